"""Training the predictor, the monitor and the query generator."""
