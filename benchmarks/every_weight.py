"""Training every weight through `snugfit train`: its speed in a budget, and its quality."""

import argparse
import contextlib
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.frozen import inputs
from benchmarks.race import Taker
from benchmarks.recipes import MINILM, RESNET, SMOLLM, sample_rows, write_photos
from benchmarks.scripts.running import TUNED_MALLOC
from benchmarks.tables import header, row
from snugfit import cli
from snugfit.cli.output import prepare_recipes
from snugfit.recipes.demo import write_digits
from snugfit.units import MIB

OPTIMIZERS = "adamw", "adafactor", "adafactor-bfloat16"
_RUNS = Path("runs")  # on a drive, as the temporary folder may not be


class Race(NamedTuple):
    model: str
    data: str
    budget_mib: int
    batch_size: int
    steps: int
    learning_steps: int  # that are not timed


RACES = {
    "MiniLM": Race(MINILM, "queries", 400, 32, 80, 30),
    "DistilBERT": Race("distilbert/distilbert-base-uncased", "queries", 650, 32, 40, 20),
    "ResNet-50": Race(RESNET, "photos", 600, 16, 8, 3),
    "SmolLM2-135M": Race(SMOLLM, "passages", 1024, 4, 7, 3),
    "SmolLM2-360M": Race(inputs.QUALITY, "passages", 1400, 2, 7, 3),
}

# The model, its data, the score, and options.
QUALITIES = {
    "text": (MINILM, "banking77", "test_accuracy"),
    "images": (RESNET, "digits", "test_accuracy", "--image-size", 64),
    "language": (SMOLLM, "short-passages", "test_loss", "--max-steps", 60, "--batch-size", 2),
}
_TOKENS = {"passages": 256, "short-passages": 64}


def _data(name: str, banking77: Path, out: Path) -> Path:
    if name == "banking77" or (folder := out / name).exists():
        return banking77 if name == "banking77" else folder
    if name in _TOKENS:
        return inputs.write_data(folder, _TOKENS[name], 2 if name == "passages" else 40)
    if name == "photos":
        for split, count in {"train": 128, "val": 8, "test": 8}.items():  # whole batches
            write_photos(folder / split, count)
    elif name == "digits":
        _write_digits(folder)
    else:  # all of the training queries, and little to evaluate
        folder.mkdir()
        (folder / "train.csv").write_bytes((banking77 / "train.csv").read_bytes())
        rows = sample_rows(banking77 / "test.csv", 32)
        for split, part in (("val", rows[:16]), ("test", rows[16:])):
            with (folder / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("text", "category"), *part])
    return folder


def _write_digits(folder: Path) -> None:
    """Two in five are for the test, so that one mistake is 0.14 points."""
    write_digits(folder / "train")
    for path in [*folder.glob("train/*/*.png")]:
        if int(path.stem) % 5 < 2:
            os.renames(path, folder / "test" / path.parent.name / path.name)


def _options(model: str, data: Path, out: str) -> tuple[object, ...]:
    language = ("--full", "--max-length", _TOKENS[data.name]) if data.name in _TOKENS else ()
    return "--model", model, "--data", data, "--out", out, "--device", "cpu", "--json", *language


def _train(model: str, data: Path, *options: object) -> dict:
    with tempfile.TemporaryDirectory(dir=_RUNS) as out:
        arguments = "-m", "snugfit", "train", *_options(model, data, out), *options
        command, environment = [sys.executable, *map(str, arguments)], {"OMP_NUM_THREADS": "1"}
        return json.loads(subprocess.check_output(command, env=os.environ | environment))


def _in_turns(steps: Iterable) -> Iterator:
    """A step's time runs from the end of the one before, so all that is between them counts."""
    sys.stdin.readline()
    started = time.perf_counter()
    for step in steps:
        print(json.dumps({"seconds": time.perf_counter() - started}), flush=True)
        sys.stdin.readline()
        started = time.perf_counter()
        yield step


def ours(*options: str) -> None:
    prepare_recipes()  # before torch is imported, as the command does
    from snugfit.recipes.updating import Updater

    updates = Updater.updates
    Updater.updates = lambda *arguments: _in_turns(updates(*arguments))
    sys.argv[1:] = "train", *options
    cli.main()


def plain(name: str, data: str) -> None:
    """The same batches through transformers' own loss, and a fused AdamW with no clipping."""
    import torch

    from snugfit.recipes.batching import training_steps
    from snugfit.recipes.host import Host
    from snugfit.recipes.job import Job, Source
    from snugfit.recipes.origin import Origin
    from snugfit.recipes.preparing import Setup, open_data
    from snugfit.system.limits import peak_bytes

    race, tokens, host = RACES[name], _TOKENS.get(Path(data).name), Host()
    settings = {"batch_size": race.batch_size, "max_tokens": tokens, "full": bool(tokens)}
    job = Job(model=Source(race.model), data=Path(data), out=Path(), **settings)
    setup = Setup(job, open_data(job, host), host, Origin.new(job))
    network = setup.model.network.train()
    optimizer = torch.optim.AdamW(network.parameters(), setup.learning_rate, fused=True)

    def train(step) -> None:
        batch = setup.train.batch(step.batches[0], "0")
        more = {"labels": batch.inputs["input_ids"], "use_cache": False} if tokens else {}
        network(**batch.inputs, **{"labels": batch.targets} | more).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = training_steps(setup.train.tokens, race.batch_size, 1, job.seed)
    for _ in _in_turns(map(train, itertools.islice(steps, race.steps))):
        pass
    print(json.dumps({"peak_bytes": peak_bytes()}))


def _race(name: str, data: Path) -> dict:
    race = RACES[name]
    options = "--memory", f"{race.budget_mib}MiB", "--batch-size", race.batch_size
    with tempfile.TemporaryDirectory(dir=_RUNS) as out, contextlib.ExitStack() as stack:
        options += *_options(race.model, data, out), "--max-steps", race.steps
        takers = (
            Taker("snugfit", __spec__.name, "ours", *options),
            Taker("plain", __spec__.name, "plain", name, data, **TUNED_MALLOC),
        )
        for taker in takers:
            stack.callback(taker.process.kill)
        for _, taker in itertools.product(range(race.steps), takers):
            taker.take_step()
        result, theirs = (taker.last_words() for taker in takers)
        with Path(out, "metrics.csv").open() as file:
            written = [int(step["written_bytes"]) for step in csv.DictReader(file)]
    seconds, plain_seconds = (
        [s["seconds"] for s in t.steps[race.learning_steps :]] for t in takers
    )
    ratios = [a / b for a, b in zip(seconds, plain_seconds, strict=True)]
    return {
        "Optimizer": result["optimizer"],
        "Budget (MiB)": race.budget_mib,
        "Peak (MiB)": result["peak_bytes"] // MIB,
        "Plain's peak (MiB)": theirs["peak_bytes"] // MIB,
        "Step (s)": f"{statistics.fmean(seconds):.3g}",
        "Against tuned plain": f"{sum(seconds) / sum(plain_seconds):.2f} "
        f"({min(ratios):.2f}-{max(ratios):.2f})",
        "Swapped, whole run (MiB)": result["swap_written_bytes"] // MIB,
        # The last step saves.
        "In steady steps (MiB)": (written[-2] - written[race.learning_steps - 1]) // MIB,
    }


def _quality(name: str, data: Path) -> dict:
    model, _, score, *options = QUALITIES[name]

    def measure(seed: int, optimizer: str) -> float:
        chosen = *options, "--optimizer", optimizer, "--seed", seed
        return _train(model, data, *chosen)[score]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # nothing here is timed
        runs = {key: pool.submit(measure, *key) for key in itertools.product(range(3), OPTIMIZERS)}
    scores = {one: [runs[seed, one].result() for seed in range(3)] for one in OPTIMIZERS}
    return {
        one: f"{statistics.fmean(found):.4f} ({min(found):.4f}-{max(found):.4f})"
        for one, found in scores.items()
    }


def main() -> None:
    cases = *RACES, *QUALITIES
    parser = argparse.ArgumentParser(prog="python -m benchmarks.every_weight", description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with its train.csv and test.csv")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-every-weight"))
    options = parser.parse_args()
    for folder in (_RUNS, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        print(f"running {name}", flush=True)
        data = _data((RACES | QUALITIES)[name][1], options.banking77, options.out)
        record = _race(name, data) if name in RACES else _quality(name, data)
        (options.out / f"{name}.json").write_text(json.dumps(record))
    for names in (RACES, QUALITIES):
        paths = {name: options.out / f"{name}.json" for name in names}
        records = {name: json.loads(p.read_text()) for name, p in paths.items() if p.exists()}
        if records:
            print("", *header("", *next(iter(records.values()))), sep="\n")
            print(*(row(name, *record.values()) for name, record in records.items()), sep="\n")


if __name__ == "__main__":
    role = {"plain": plain, "ours": ours}.get("".join(sys.argv[1:2]))
    role(*sys.argv[2:]) if role else main()
