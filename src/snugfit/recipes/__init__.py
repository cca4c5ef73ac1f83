"""Ready-made training tasks."""
