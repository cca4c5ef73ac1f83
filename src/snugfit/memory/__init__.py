"""The memory budget: the native core, and the tracing and planning that steer it."""
