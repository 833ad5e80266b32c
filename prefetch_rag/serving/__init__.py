"""The OpenAI chat protocol over Ray Serve: one gateway in front of the replicas."""
