"""The programs that run on the device, and launching them."""
