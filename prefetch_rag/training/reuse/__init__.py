"""Learning how to reuse stored KV, from the same model's full prefill."""
