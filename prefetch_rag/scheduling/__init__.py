"""Which request runs next, and with how many rows. Nothing here handles a tensor."""
