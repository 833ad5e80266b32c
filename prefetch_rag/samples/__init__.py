"""This package holds the sample text on which models are calibrated."""
