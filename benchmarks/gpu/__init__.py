"""The CUDA path, checked and timed with no network and none of our other dependencies."""
