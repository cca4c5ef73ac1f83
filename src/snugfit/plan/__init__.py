"""Planning: a trace and a machine in, a plan out. Nothing here imports torch or does I/O."""
