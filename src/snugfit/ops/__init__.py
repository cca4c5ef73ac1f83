"""What snugfit knows about each operator. Nothing here imports torch."""
