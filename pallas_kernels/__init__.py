"""The two operations of a transformer step, each with an XLA reference and a kernel for Hopper."""
