"""This package turns chunks into stored KV, and uses that KV to read prompts sooner."""
