"""This package trains the predictor, the monitor and the query generator."""
