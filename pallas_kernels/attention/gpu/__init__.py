"""Attention in Pallas Mosaic GPU, for "hopper" and "mma". Start at `launch`, then `kernel`."""
