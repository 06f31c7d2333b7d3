"""Speculative decoding: where drafts come from, and when they pay."""
