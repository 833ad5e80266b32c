"""Pipelines as people build them, each timed and judged in one run."""
