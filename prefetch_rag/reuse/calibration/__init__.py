"""A model's calibration is its quick fit, and the transform of its codec."""
