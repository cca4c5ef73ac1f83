"""Limits on what a run writes to its drive."""
