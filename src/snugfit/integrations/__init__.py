"""Ways into the programs that people already run."""
