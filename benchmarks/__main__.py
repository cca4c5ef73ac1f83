"""Runs the benchmarks, keeps their records, and prints the tables of `docs/benchmarks.md`."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.race import ContenderFailedError
from benchmarks.suites import DEFAULT_SUITES, SUITES
from snugfit.system.machine import describe_machine


def _processor() -> str:
    cores, vectors = len(os.sched_getaffinity(0)), torch.backends.cpu.get_cpu_capability()
    return f"{cores} cores of {describe_machine()} ({vectors}), torch {torch.__version__}"


def _processor_ticks() -> list[int]:
    """By kind of work. The last are those that a virtual machine's host has given to others."""
    return [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]


def _run(suite: str, case: str, turns: int | None) -> dict:
    print(f"running {suite}:{case}", flush=True)
    run, _, default_turns = SUITES[suite]
    started, ticks = time.monotonic(), _processor_ticks()
    try:
        outcome = {"records": run(case, turns or default_turns)}
    except ContenderFailedError as error:
        outcome = {"failure": str(error)}
    spent = [now - then for now, then in zip(_processor_ticks(), ticks, strict=True)]
    seconds, stolen = time.monotonic() - started, spent[-1] / max(sum(spent), 1)
    print(f"  {seconds:.0f} s, of which the host gave {stolen:.0%} to other guests", flush=True)
    return outcome | {"processor": _processor()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="SUITE[:CASE]",
        help=f"such as headline:S. The default is {', '.join(DEFAULT_SUITES)}. The other suites "
        f"are {', '.join(suite for suite in SUITES if suite not in DEFAULT_SUITES)}",
    )
    parser.add_argument("--turns", type=int, help="counted steps per contender")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument(
        "--report-only", action="store_true", help="run nothing, and print the records in --out"
    )
    options = parser.parse_args()

    paths = {}
    for selection in options.cases or (SUITES if options.report_only else DEFAULT_SUITES):
        suite, _, only = selection.partition(":")
        if suite not in SUITES or (only and only not in SUITES[suite].cases):
            parser.error(f"there is no benchmark {selection!r}")
        for case in [only] if only else SUITES[suite].cases:
            paths[suite, case] = options.out / f"{suite}.{case}.json"

    options.out.mkdir(parents=True, exist_ok=True)
    if not options.report_only:
        for (suite, case), path in paths.items():
            path.write_text(json.dumps(_run(suite, case, options.turns), indent=1))

    outcomes = {key: json.loads(path.read_text()) for key, path in paths.items() if path.exists()}
    results = {key: outcome["records"] for key, outcome in outcomes.items() if "records" in outcome}
    for processor in sorted({outcome["processor"] for outcome in outcomes.values()}):
        print(f"\nMeasured on {processor}.")
    print(report.tables(results))
    report.plot(results, options.out / "time-against-memory.png")
    if failed := [key for key in outcomes if key not in results]:
        lines = (f"{':'.join(key)} failed: {outcomes[key]['failure']}" for key in failed)
        sys.exit("\n" + "\n".join(lines))


if __name__ == "__main__":
    main()
