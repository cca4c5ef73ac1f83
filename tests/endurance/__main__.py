"""Runs the endurance trials, and prints what each has seen."""

import argparse
import tempfile
import time
from pathlib import Path

from endurance import kills, power_cuts, programs, shapes

# Each one's function, and its full count.
TRIALS = {
    "shapes": (shapes.run, 5000),
    "kills": (kills.run, 200),
    "cuts": (power_cuts.run, 50),
    "programs": (programs.run, 100_000),
}


def main():
    parser = argparse.ArgumentParser(prog="make endurance ARGS=...", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="TRIAL[:COUNT]", help=", ".join(TRIALS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on a drive, for files")
    options = parser.parse_args()
    chosen = [trial.partition(":") for trial in options.trials or TRIALS]
    for name, _, count in chosen:
        if name not in TRIALS or (count and not count.isdecimal()):
            parser.error(f"there is no trial {name}:{count}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, _, count in chosen:
        run, full_count = TRIALS[name]
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            figures = run(int(count or full_count), options.seed, Path(folder).resolve())
        print(f"{name} passed in {time.monotonic() - started:.0f} s", flush=True)
        for label, value in figures.items():
            print(f"  {label}: {value}", flush=True)


main()
