"""Checks and timings of the GPU back end, through the public classes and on random weights."""
