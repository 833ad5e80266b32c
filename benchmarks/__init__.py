"""These benchmarks measure us against stock pipelines. They are not part of the package."""
