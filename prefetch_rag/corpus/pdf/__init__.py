"""This package reads PDF files from the characters and rules that PDFium finds on each page."""
