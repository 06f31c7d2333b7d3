"""The KV cache on the device: `pages` has the pools, and `rows` the cache of the pure functions."""
