"""What is known about a model's stored KV: the quick fit, and what was learned on top."""
