"""Small made-up data sets, in the forms that each library reads."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

STEPS = 4  # in an epoch, at each job's batch size

_COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (40, 60, 220)}
_SENTENCE = "why has the bank not sent my lost card again when a fee is taken today please"


def write_data(folder: Path) -> None:
    rng = random.Random(0)
    for split, batches in {"train": STEPS, "test": 1}.items():
        _write_classes(folder / "classes" / split, 16 * batches, rng)
        _write_boxes(folder / "boxes", split, 8 * batches, rng)
        _write_rows(folder / "chats", split, [_chat(rng) for _ in range(2 * batches)])
        _write_rows(folder / "choices", split, [_choice(rng) for _ in range(2 * batches)])
        _write_rows(folder / "pairs", split, [_pair(rng) for _ in range(32 * batches)])
    boxes = {"path": str(folder / "boxes"), "train": "images/train", "val": "images/test"}
    (folder / "boxes.yaml").write_text(json.dumps(boxes | {"names": list(_COLOURS)}))


def _photo(path: Path, colours: list[str], rng: random.Random) -> list[str]:
    """Noise with a box of each colour. Returns their labels, as YOLO has them."""
    size, labels = (640, 480), []
    noise = np.random.default_rng(rng.randrange(2**32)).integers(256, size=(60, 80, 3), dtype="u1")
    image = Image.fromarray(noise).resize(size)
    for colour in colours:
        centre, sides = ([rng.uniform(*r) for _ in size] for r in ((0.25, 0.75), (0.1, 0.45)))
        ends = [(c + d * s) * n for d in (-0.5, 0.5) for c, s, n in zip(centre, sides, size)]  # noqa: B905
        ImageDraw.Draw(image).rectangle(ends, _COLOURS[colour])
        labels.append(" ".join(map(str, [list(_COLOURS).index(colour), *centre, *sides])))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return labels


def _write_classes(folder: Path, count: int, rng: random.Random) -> None:
    for index in range(count):
        colour = list(_COLOURS)[index % len(_COLOURS)]
        _photo(folder / colour / f"{index}.jpg", [colour], rng)


def _write_boxes(folder: Path, split: str, count: int, rng: random.Random) -> None:
    (folder / "labels" / split).mkdir(parents=True)
    for index in range(count):
        colours = rng.choices(list(_COLOURS), k=rng.randint(1, 5))
        labels = _photo(folder / "images" / split / f"{index}.jpg", colours, rng)
        (folder / "labels" / split / f"{index}.txt").write_text("\n".join(labels))


def _write_rows(folder: Path, split: str, rows: list[dict]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _text(rng: random.Random, most: int) -> str:
    return " ".join(rng.choices(_SENTENCE.split(), k=rng.randint(most // 4, most)))


def _turn(role: str, rng: random.Random) -> list[dict]:
    return [{"role": role, "content": _text(rng, 60)}]


def _chat(rng: random.Random) -> dict:
    return {"messages": _turn("user", rng) + _turn("assistant", rng)}


def _choice(rng: random.Random) -> dict:
    answers = {key: _turn("assistant", rng) for key in ("chosen", "rejected")}
    return {"prompt": _turn("user", rng)} | answers


def _pair(rng: random.Random) -> dict:
    return {"anchor": _text(rng, 24), "positive": _text(rng, 72)}
