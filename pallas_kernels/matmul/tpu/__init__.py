"""The matmul in Pallas for a TPU. Start at `kernel`."""
