"""Training every weight through `snugfit train`: its speed in a budget, and its quality."""

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.frozen import inputs
from benchmarks.recipes import MINILM, RESNET, SMOLLM, sample_rows, write_photos
from benchmarks.scripts.running import TUNED_MALLOC
from benchmarks.tables import header, row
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
    "ResNet-50": Race(RESNET, "photos", 600, 16, 5, 2),
    "SmolLM2-135M": Race(SMOLLM, "passages", 1024, 4, 5, 2),
    "SmolLM2-360M": Race(inputs.QUALITY, "passages", 1400, 2, 5, 2),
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
        write_photos(folder, 100)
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


def _train(model: str, data: Path, *options: object, **environment: str) -> dict:
    is_language = data.name in _TOKENS
    options += ("--full", "--max-length", _TOKENS[data.name]) if is_language else ()
    with tempfile.TemporaryDirectory(dir=_RUNS) as out:
        job = "--model", model, "--data", data, "--out", out, "--device", "cpu", *options
        record = _call("snugfit", "train", *job, "--json", **environment)
        with Path(out, "metrics.csv").open() as file:
            return record | {"metrics": list(csv.DictReader(file))}


def _call(*arguments: object, **environment: str) -> dict:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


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
    network, seconds = setup.model.network.train(), []
    optimizer = torch.optim.AdamW(network.parameters(), setup.learning_rate, fused=True)
    steps = training_steps(setup.train.tokens, race.batch_size, 1, job.seed)
    for step in itertools.islice(steps, race.steps):
        batch, started = setup.train.batch(step.batches[0], "0"), time.perf_counter()
        more = {"labels": batch.inputs["input_ids"], "use_cache": False} if tokens else {}
        network(**batch.inputs, **{"labels": batch.targets} | more).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": seconds, "peak_bytes": peak_bytes()}))


def _race(name: str, data: Path) -> dict:
    race = RACES[name]
    options = "--memory", f"{race.budget_mib}MiB", "--batch-size", race.batch_size
    ours = _train(race.model, data, *options, "--max-steps", race.steps)
    theirs = _call("benchmarks.every_weight", "plain", name, data, **TUNED_MALLOC)
    steady = ours["metrics"][race.learning_steps - 1 :]
    seconds = [float(b["seconds"]) - float(a["seconds"]) for a, b in itertools.pairwise(steady)]
    plain_seconds = theirs["seconds"][race.learning_steps :]
    ratios = [a / b for a, b in zip(seconds, plain_seconds, strict=True)]
    first, *_, last = (int(step["written_bytes"]) for step in steady[:-1])  # the last saves
    return {
        "Optimizer": ours["optimizer"],
        "Budget (MiB)": race.budget_mib,
        "Peak (MiB)": ours["peak_bytes"] // MIB,
        "Plain's peak (MiB)": theirs["peak_bytes"] // MIB,
        "Step (s)": f"{statistics.fmean(seconds):.3g}",
        "Against tuned plain": f"{sum(seconds) / sum(plain_seconds):.2f} "
        f"({min(ratios):.2f}-{max(ratios):.2f})",
        "Swapped, whole run (MiB)": ours["swap_written_bytes"] // MIB,
        "In steady steps (MiB)": (last - first) // MIB,
    }


def _quality(name: str, data: Path) -> dict:
    model, _, score, *options = QUALITIES[name]

    def measure(seed: int, optimizer: str) -> float:
        chosen = *options, "--optimizer", optimizer, "--seed", seed
        return _train(model, data, *chosen, OMP_NUM_THREADS="1")[score]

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
    plain(*sys.argv[2:]) if sys.argv[1:2] == ["plain"] else main()
