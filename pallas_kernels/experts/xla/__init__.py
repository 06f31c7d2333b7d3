"""The routed experts in plain XLA. They define the result, and run on every chip."""
