"""Continuous batching over a paged cache.

`core` ties together the `scheduler` and its page `pool`, which hold no device arrays, and the `runner`,
which turns each of their plans into calls of the compiled `programs`.
"""
