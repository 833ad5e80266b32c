"""This package reports what a call did, draws a picture of that, and compares pipelines."""
