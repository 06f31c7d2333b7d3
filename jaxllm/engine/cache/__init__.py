"""Which pages of the KV cache hold what. Nothing here holds an array."""
