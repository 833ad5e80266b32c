"""Repair chooses how many stored tokens to compute again, and which."""
