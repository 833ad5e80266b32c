"""These benchmarks measure what looking ahead and fetching mid-answer gain, and what they cost."""
