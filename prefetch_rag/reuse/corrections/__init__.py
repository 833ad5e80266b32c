"""What is done to stored KV once it is in a prompt."""
