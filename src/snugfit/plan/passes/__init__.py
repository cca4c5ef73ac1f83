"""The passes that turn a trace into a plan, in order. Each is a pure function.

- `recompute` drops values and recomputes them. It reads `lineage` and `costs`, fills a `timetable`
  by `sweep` and `pruning`, and writes the result out as a new trace by `rewriting`.
- `swap` moves what is still over the room. It chooses bytes by `cover`, and times by `schedule`.
"""
