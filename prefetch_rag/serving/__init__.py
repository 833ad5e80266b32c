"""A server for the OpenAI chat protocol: one gateway in front of one replica, or of several."""
