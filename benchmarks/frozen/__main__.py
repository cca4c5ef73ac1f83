"""Races LoRA on frozen weights, keeps the records, and prints their table."""

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.frozen import inputs
from benchmarks.frozen.contenders import PEERS
from benchmarks.scripts.running import TUNED_MALLOC
from benchmarks.tables import header, row
from snugfit.units import MIB

_STEPS, _LEARNING_STEPS = 7, 3

# The model, its budget in MiB, the rows of a batch, and the drive's bytes a second.
_RACES = {
    "L": (lambda _: inputs.L, 800, 2, 0),
    "L-Q4": (inputs.quantized, 600, 2, 0),
    "L-Q4-slow-drive": (inputs.quantized, 600, 2, 250_000_000),
    "XL": (inputs.extra_large, 1024, 1, 0),
}
_CASES = *_RACES, "peers", "rate", "gradients", "quality"


def _call(*arguments: object, **environment: str) -> dict:
    command = [sys.executable, "-m", "benchmarks.frozen.contenders", *map(str, arguments)]
    printed = subprocess.run(
        command, env=os.environ | environment, check=True, stdout=subprocess.PIPE
    )
    return {k: v for line in printed.stdout.splitlines() for k, v in json.loads(line).items()}


def _train(data: Path, model: object, tokens: int, drive: int, *options, **environment) -> dict:
    with tempfile.TemporaryDirectory(dir=data.parent) as out:
        job = "--model", model, "--data", data, "--out", out, "--max-length", tokens
        record = _call("snugfit", drive, "train", *job, "--device", "cpu", *options, **environment)
        with Path(out, "metrics.csv").open() as file:
            steady = list(csv.DictReader(file))[_LEARNING_STEPS - 1 :]
    times, writes = ([float(step[key]) for step in steady] for key in ("seconds", "written_bytes"))
    seconds = [after - before for before, after in itertools.pairwise(times)]
    steps = {"step_seconds": statistics.median(seconds), "range": (min(seconds), max(seconds))}
    return record | steps | {"steady_written_bytes": writes[-1] - writes[0]}


def _measure(case: str, folder: Path) -> dict:
    if case in _RACES:
        model, budget_mib, rows, drive = _RACES[case]
        data = inputs.write_data(folder / "data-256", 256, 2)
        options = "--memory", f"{budget_mib}MiB", "--batch-size", rows, "--max-steps", _STEPS
        return {case: _train(data, model(folder), 256, drive, *options) | {"tokens": 256 * rows}}
    if case == "peers":
        # bitsandbytes is kept apart, since peft imports it wherever it is installed.
        environment = TUNED_MALLOC | {"PYTHONPATH": "build/peers"}
        return {kind: _call("peer", kind, inputs.L, 4, **environment) for kind in PEERS}
    if case != "quality":
        return _call(case, *[inputs.QUALITY] * (case == "gradients"))
    data = inputs.write_data(folder / "data-64", 64, 100)

    def held_out_loss(precision: str, seed: int) -> float:
        options = "--precision", precision, "--seed", seed, "--batch-size", 2, "--max-steps", 200
        return _train(data, inputs.QUALITY, 64, 0, *options, OMP_NUM_THREADS="1")["test_loss"]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # nothing here is timed
        runs = {p: pool.map(held_out_loss, [p] * 3, range(3)) for p in ("float32", "auto")}
        return {precision: list(losses) for precision, losses in runs.items()}


def _table(records: dict[str, dict]) -> Iterator[str]:
    yield from header(
        "Contender", "Peak (MiB)", "Step (s)", "Tokens a second",
        "Written, whole run (MiB)", "Written in steady steps (MiB)",
    )  # fmt: skip
    for name, record in records.items():
        seconds = record["step_seconds"]
        spread = " ({:.1f}-{:.1f})".format(*record["range"]) if "range" in record else ""
        traffic = "all_written_bytes", "steady_written_bytes"
        yield row(
            name, round(record["peak_bytes"] / MIB), f"{seconds:.1f}{spread}",
            f"{record['tokens'] / seconds:.1f}",
            *(round(record[key] / MIB) if key in record else "" for key in traffic),
        )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frozen", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(_CASES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-frozen"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(_CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    paths = {case: options.out / f"{case}.json" for case in _CASES}
    for case in options.cases or _CASES:
        print(f"running {case}", flush=True)
        paths[case].write_text(json.dumps(_measure(case, options.out)))
    found = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
    raced = {k: v for case in (*_RACES, "peers") for k, v in found.pop(case, {}).items()}
    print(
        "", *_table(raced), "", *(f"{case}: {record}" for case, record in found.items()), sep="\n"
    )


if __name__ == "__main__":
    main()
