"""This package finds the stored chunks and the question in a prompt."""
