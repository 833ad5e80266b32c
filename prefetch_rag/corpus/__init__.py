"""This package reads documents and indexes them in Chroma, for the command line."""
