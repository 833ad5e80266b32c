"""What a call did: its report, the picture of that, and comparisons."""
