"""The server speaks OpenAI's chat protocol through one gateway, for one replica or several."""
