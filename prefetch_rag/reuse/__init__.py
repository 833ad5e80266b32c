"""Turning chunks into stored KV, and stored KV into a prompt that has been read."""
