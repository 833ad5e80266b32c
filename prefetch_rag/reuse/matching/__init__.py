"""Finding stored chunks and the question in a prompt."""
