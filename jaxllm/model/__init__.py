"""The transformer as pure functions: its configuration, its parameters and their shardings."""
