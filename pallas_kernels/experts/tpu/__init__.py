"""The routed experts in Pallas for a TPU, built from the functions of its matmul."""
