"""This package has the plumbing that knows nothing of models."""
