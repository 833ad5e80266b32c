"""prefetch-rag against every peer, each in a process of its own, on the same questions."""
