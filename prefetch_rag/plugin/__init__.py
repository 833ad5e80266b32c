"""What the two frameworks' LLM classes share."""
