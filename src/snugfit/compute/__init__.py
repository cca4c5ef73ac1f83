"""Shares heavy operators between the CPU and an OpenCL device, on the same memory."""
