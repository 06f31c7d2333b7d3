"""The routed experts in Pallas Mosaic GPU, built from the matmul's device functions."""
