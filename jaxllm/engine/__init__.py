"""Continuous batching over a paged cache.

`core` ties together the `replicas`, each a `scheduler` with a page `pool` and no device arrays, and the
`runner`, which turns their plans into calls of the compiled `programs`. `speculation` lengthens a plan by
guesses, from `ngrams` or a `draft_model`.
"""
