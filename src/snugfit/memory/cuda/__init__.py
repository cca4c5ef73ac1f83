"""The budget for a GPU's memory: a second backend for the same trace, planner and tape."""
