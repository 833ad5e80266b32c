"""Looking things up while writing, against a Chroma server that is slow to answer."""
