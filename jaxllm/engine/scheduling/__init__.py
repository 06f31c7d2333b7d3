"""Which tokens of which requests each step computes. Nothing here holds an array."""
