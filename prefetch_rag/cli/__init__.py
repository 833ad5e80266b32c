"""This package implements the `prefetch-rag` command."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
