"""This package holds what the LLM and retriever classes of the two frameworks share."""
