"""Reading documents and indexing them in Chroma, for the command line."""
