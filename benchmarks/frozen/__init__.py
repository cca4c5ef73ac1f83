"""LoRA on billions of frozen weights, through `snugfit train` and beside its peers."""
