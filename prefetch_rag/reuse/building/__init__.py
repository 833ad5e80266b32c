"""Computing chunks' KV and storing it."""
