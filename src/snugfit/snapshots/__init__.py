"""Lossless delta snapshots. `docs/snapshot-format.md` specifies what is stored."""
