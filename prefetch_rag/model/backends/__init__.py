"""Each back end is one way to run a forward pass, and `selection` chooses among them."""
