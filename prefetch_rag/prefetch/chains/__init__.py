"""This package finds the chunks that together answer a question, from their words alone."""
