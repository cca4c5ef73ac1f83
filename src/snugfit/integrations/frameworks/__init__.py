"""The budget and delta snapshots for Hugging Face's Trainer and for Lightning."""
