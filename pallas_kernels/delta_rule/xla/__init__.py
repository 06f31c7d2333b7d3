"""The delta rule in plain XLA."""
