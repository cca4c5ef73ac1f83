"""Hugging Face models, each with the way from examples to its loss."""
