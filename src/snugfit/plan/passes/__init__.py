"""The passes that turn a trace into a plan. Each is a pure function."""
