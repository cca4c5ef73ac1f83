"""Reading users' training data."""
