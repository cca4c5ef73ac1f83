"""The device: its kernels, its view of host memory, and the probe that vouches for both."""
