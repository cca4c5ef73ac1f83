"""Frozen weights, which stay in their file and in its encoding."""
