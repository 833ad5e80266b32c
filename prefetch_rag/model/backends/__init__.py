"""The ways to run a forward pass, and how one is chosen."""
