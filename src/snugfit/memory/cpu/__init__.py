"""The backend for CPU tensors: the native core, and what surrounds it."""
