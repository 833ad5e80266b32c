"""This package keeps the KV of earlier prompts, for later ones that begin with the same tokens."""
