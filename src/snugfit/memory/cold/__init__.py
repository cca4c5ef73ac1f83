"""Cold memory: what the interpreter and its libraries hold, and no step touches."""
