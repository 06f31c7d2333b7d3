"""Attention in plain XLA. It defines the result, and runs on every chip."""
