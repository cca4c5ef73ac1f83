"""Other people's training code under `snugfit run`, beside plain Python."""
