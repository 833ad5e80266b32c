"""The package's own text, on which models are calibrated."""
