"""Choosing which stored tokens to compute again."""
