"""This package checks and times the GPU back end through the public classes, on random weights."""
