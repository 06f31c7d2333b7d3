"""Continuous batching over a paged cache.

`frontend` makes a call's requests. `core` steps them: `scheduling` plans a step, with pages from `cache`,
`speculation` lengthens the plan by drafts, and `execution` launches it.
"""
