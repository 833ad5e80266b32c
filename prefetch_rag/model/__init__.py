"""Loading a transformers model and stepping it fast."""
