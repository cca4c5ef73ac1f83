"""Runs each job three times: plain for its peak, with a tuned malloc, and under `snugfit run`."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scripts.data import STEPS, write_data
from benchmarks.scripts.running import JOBS, TUNED_MALLOC, JobFailedError, run_job
from benchmarks.tables import header, row
from snugfit.units import MIB

_ABOVE_STATE_BYTES = 350 * MIB


def budget_for(plain: dict) -> int:
    return max(plain["peak_bytes"] // 2, plain["state_bytes"] + _ABOVE_STATE_BYTES) // MIB * MIB


def measure(name: str, folder: Path, *, reuses_plain: bool) -> None:
    def run(label: str, *budget_bytes: int, **environment: str) -> dict:
        path = folder / f"{name}.{label}.json"
        if budget_bytes or not (reuses_plain and path.exists()):
            print(f"running {name}: {label}", flush=True)
            path.unlink(missing_ok=True)
            log = path.with_suffix(".log")
            record = run_job(name, folder / "data", log, *budget_bytes, **environment)
            path.write_text(json.dumps(record))
        return json.loads(path.read_text())

    budget_bytes = budget_for(run("plain"))
    run("tuned", **TUNED_MALLOC)
    run("snugfit", budget_bytes)


def table(names: list[str], folder: Path) -> Iterator[str]:
    yield from header(
        "Job", "Plain's peak (MiB)", "Budget (MiB)", "Peak (MiB)", "Tuned plain's step (s)",
        "Step against tuned plain", "Whole job against tuned plain", "Written at first (MiB)",
        "Written later (MiB)", "Same bits",
    )  # fmt: skip
    for name in names:
        paths = [folder / f"{name}.{label}.json" for label in ("plain", "tuned", "snugfit")]
        if all(path.exists() for path in paths):
            plain, tuned, ours = (json.loads(path.read_text()) for path in paths)
            early_bytes = ours["updates"][STEPS - 1][1]
            later_bytes = ours["stats"]["swap_written_bytes"] - early_bytes
            sizes = plain["peak_bytes"], budget_for(plain), ours["peak_bytes"]
            yield row(
                name, *(round(size / MIB) for size in sizes), f"{_step_seconds(tuned):.2f}",
                f"{_step_seconds(ours) / _step_seconds(tuned):.2f}",
                f"{ours['seconds'] / tuned['seconds']:.2f}", round(early_bytes / MIB),
                round(later_bytes / MIB), "yes" if ours["digest"] == plain["digest"] else "no",
            )  # fmt: skip


def _step_seconds(record: dict) -> float:
    """From the end of the first epoch on, with the evaluations and saves that fall between."""
    times = [at for at, _ in record["updates"][STEPS - 1 :]]
    return (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scripts", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-scripts"))
    parser.add_argument("--reuse-plain", action="store_true", help="run only snugfit again")
    options = parser.parse_args()
    names, folder, failures = options.jobs or list(JOBS), options.out.absolute(), []
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    if not (folder / "data").exists():
        write_data(folder / "data")
    for name in names:
        try:
            measure(name, folder, reuses_plain=options.reuse_plain)
        except JobFailedError as error:
            failures.append(f"{name} failed: {error}")
    print("", *table(names, folder), sep="\n")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
