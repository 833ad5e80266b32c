"""Benchmarks against stock pipelines. They are not part of the package."""
