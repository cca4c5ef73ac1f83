"""Runs the benchmarks, keeps their records, and prints the tables of `docs/benchmarks.md`."""

import argparse
import json
from pathlib import Path

from benchmarks import report
from benchmarks.suites import SUITES


def _processor_ticks() -> list[int]:
    """By kind of work. The last are those that a virtual machine's host has given to others."""
    return [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="SUITE[:CASE]",
        help=f"such as peers:R. The default is every suite: {', '.join(SUITES)}",
    )
    parser.add_argument("--turns", type=int, help="steady steps per contender")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--report-only", action="store_true", help="use the records in --out")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    for selection in () if options.report_only else options.cases or SUITES:
        suite, _, only = selection.partition(":")
        if suite not in SUITES or (only and only not in SUITES[suite][1]):
            parser.error(f"there is no benchmark {selection!r}")
        run, cases, turns = SUITES[suite]
        for case in [only] if only else cases:
            print(f"running {suite}:{case}", flush=True)
            ticks = _processor_ticks()
            records = run(case, options.turns or turns)
            spent = [now - then for now, then in zip(_processor_ticks(), ticks, strict=True)]
            print(f"  the host took {spent[-1] / max(sum(spent), 1):.0%} of the time", flush=True)
            (options.out / f"{suite}.{case}.json").write_text(json.dumps(records, indent=1))

    results = {
        (suite, case): json.loads(path.read_text())
        for suite, (_, cases, _) in SUITES.items()
        for case in cases
        if (path := options.out / f"{suite}.{case}.json").exists()
    }
    print(report.tables(results))
    report.plot(results, options.out / "time-against-memory.png")


if __name__ == "__main__":
    main()
