"""This package trains one model's parts, for `prefetch-rag train` and `prefetch-rag calibrate`."""
