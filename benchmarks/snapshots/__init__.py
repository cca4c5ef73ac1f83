"""The benchmarks of snapshots. `python -m benchmarks.snapshots --help` lists them."""
