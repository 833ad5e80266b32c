"""This package decides which request runs next, and with how many rows. It handles no tensor."""
