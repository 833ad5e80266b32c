"""This package loads a transformers model, and computes its steps fast."""
