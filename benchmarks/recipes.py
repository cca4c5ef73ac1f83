"""`snugfit train` as its users run it, on Banking77 and on crops of two photos."""

import argparse
import csv
import itertools
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from snugfit.units import MIB

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "microsoft/resnet-50"
ANSWER = "Ticket filed under: {}."


def text(banking77: Path, work: Path) -> dict:
    return _train(work / "run", MINILM, banking77, "--memory", "700MiB", "--optimizer", "adamw")


def lora(banking77: Path, work: Path) -> dict:
    """Each query is answered with its intent, in a fixed phrase."""
    with (work / "chats.jsonl").open("w") as file:
        for query, intent in sample_rows(banking77 / "train.csv", 500):
            turns = ("user", query), ("assistant", ANSWER.format(intent.replace("_", " ")))
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)
    budget = "--memory", "900MiB", "--write-limit", 0
    record = _train(work / "run", SMOLLM, work / "chats.jsonl", "--epochs", 1, *budget)
    for query, _ in sample_rows(banking77 / "test.csv", 2):
        for name, model in (("before", SMOLLM), ("after", work / "run")):
            asked = "--model", model, "--prompt", query, "--max-new-tokens", 20
            answer = _snugfit("generate", *asked, *budget)
            record[f"{name}: {query}"] = f"{answer['text']} ({answer['peak_bytes'] // MIB} MiB)"
    return record


def frozen(_: Path, work: Path) -> dict:
    """An epoch's time has its evaluation in it, and is read from the clock between two of them."""
    write_photos(photos := work / "photos", 320)
    ways = {
        "cached": ("--memory", "600MiB"),
        "not cached": ("--memory", "600MiB", "--no-cache"),
        "not cached, ample memory": ("--no-cache",),
    }
    return {
        name: _train(work / name, RESNET, photos, "--freeze", "--epochs", 4, *options)
        for name, options in ways.items()
    }


def images(_: Path, work: Path) -> dict:
    write_photos(photos := work / "photos", 180)
    return _train(work / "run", RESNET, photos, "--epochs", 2, "--memory", "1100MiB")


def _train(out: Path, model: str, data: Path, *options: object) -> dict:
    evaluated_at: list[float] = []
    arguments = "--model", model, "--data", data, "--out", out, *options
    fields = _snugfit("train", *arguments, evaluated_at=evaluated_at)
    names = "steps", "train_seconds", "cache_seconds", "initial_eval_loss", "eval_loss"
    tested = {name: value for name, value in fields.items() if name.startswith("test_")}
    return (
        {name: fields[name] for name in names}
        | tested
        | {
            "peak_mib": fields["peak_bytes"] // MIB,
            "one_off_mib": fields["learning_written_bytes"] // MIB,
            "steady_mib": (fields["swap_written_bytes"] - fields["learning_written_bytes"]) // MIB,
            "data_share": fields["data_seconds"] / fields["train_seconds"],
            "later_epoch_seconds": [round(b - a, 3) for a, b in itertools.pairwise(evaluated_at)],
        }
    )


def _snugfit(*arguments: object, evaluated_at: list[float] | None = None) -> dict:
    command = [sys.executable, "-m", "snugfit", *map(str, arguments), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        for line in process.stderr:
            sys.stderr.write(line)
            if "  validation " in line and evaluated_at is not None:
                evaluated_at.append(time.monotonic())
        fields = json.load(process.stdout)
    if process.returncode:
        sys.exit(fields["error"])
    return fields


def sample_rows(path: Path, count: int) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return random.Random(0).sample(list(csv.reader(file))[1:], count)


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of ImageNet's usual size."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    chance = random.Random(0)
    for label, photo in enumerate(load_sample_images().images):
        (folder / str(label)).mkdir(parents=True)
        for index in range(count // 2):
            left, top = chance.randint(0, 400), chance.randint(0, 240)
            crop = Image.fromarray(photo[top : top + 180, left : left + 240]).resize((500, 375))
            crop.save(folder / str(label) / f"{index}.jpg", quality=90)


def main() -> None:
    cases = {case.__name__: case for case in (text, lora, frozen, images)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with its train.csv and test.csv")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--out", type=Path, default=Path("runs/bench/recipes"))
    options = parser.parse_args()
    for name in options.only:
        shutil.rmtree(work := options.out / name, ignore_errors=True)
        work.mkdir(parents=True)
        print(name, json.dumps(cases[name](options.banking77, work), indent=1), flush=True)


if __name__ == "__main__":
    main()
