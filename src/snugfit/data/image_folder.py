"""A folder of class folders, divided into training and held-out examples."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from snugfit.data.images import load_image
from snugfit.errors import DataError

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}
_HELD_OUT_NAMES = ("val", "valid", "validation", "test")
_HELD_OUT_SHARE = 0.1
_LAYOUT = "Put the images of each class in a folder of its own, like DATA/cat/1.jpg."


class Example(NamedTuple):
    path: Path
    label: int


@dataclass(frozen=True)
class ImageFolder:
    classes: tuple[str, ...]
    train: tuple[Example, ...]
    held_out: tuple[Example, ...]
    ignored: tuple[Path, ...]  # files that are not images, or lie in no class folder

    def digest(self) -> bytes:
        """Of each image's bytes, label and place in the order. The folder may move."""
        hashed = xxhash.xxh3_64(repr((self.classes, len(self.train))).encode())
        for path, label in self.train + self.held_out:
            hashed.update(f"{label}:{xxhash.xxh3_64_hexdigest(path.read_bytes())}".encode())
        return hashed.digest()


def read_image_folder(root: Path) -> ImageFolder:
    """Lists the examples, and decodes each one so that a bad file is named before training."""
    if not root.is_dir():
        raise DataError(
            f"{root} {'is not a folder' if root.exists() else 'does not exist'}. {_LAYOUT}"
        )
    ignored: list[Path] = []
    splits = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    held_out: dict[str, list[Path]] = {}
    # "train" may also be a class, beside "bus" and "car".
    if "train" in splits and set(splits) <= {"train", *_HELD_OUT_NAMES}:
        root = splits["train"]
        if name := next((name for name in _HELD_OUT_NAMES if name in splits), None):
            held_out = _read_classes(splits[name], ignored)
    train = _read_classes(root, ignored)

    if empty := [name for name, paths in train.items() if not paths]:
        raise DataError(f"The class folder {root / empty[0]} holds no images. Fill or remove it.")
    if len(train) < 2:
        raise DataError(
            f"Training needs two classes or more, and {root} has {len(train)}. {_LAYOUT}"
        )
    if unknown := sorted(held_out.keys() - train.keys()):
        raise DataError(f"The class {unknown[0]!r} has held-out images, but no folder in {root}.")
    if not any(held_out.values()):
        for name, paths in train.items():
            train[name], held_out[name] = _split(paths, root)
    if not any(held_out.values()):
        raise DataError(f"No class in {root} has two images, so none can be held out for testing.")

    def examples(by_class: dict[str, list[Path]]) -> tuple[Example, ...]:
        labelled = enumerate(by_class.get(name, ()) for name in train)
        return tuple(Example(path, label) for label, paths in labelled for path in paths)

    classes = tuple(os.fsencode(name).decode(errors="backslashreplace") for name in train)
    folder = ImageFolder(classes, examples(train), examples(held_out), tuple(ignored))
    for example in folder.train + folder.held_out:
        load_image(example.path, wanted_pixels=32)
    return folder


def _read_classes(root: Path, ignored: list[Path]) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for entry in _entries(root):
        if not entry.is_dir():
            ignored.append(entry)
            continue
        images = classes[entry.name] = []
        for path in _files(entry, {root.resolve()}):
            (images if path.suffix.lower() in _SUFFIXES else ignored).append(path)
    return classes


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link back up
        return
    visited.add(folder.resolve())
    for entry in _entries(folder):
        yield from _files(entry, visited) if entry.is_dir() else [entry]


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from error
    return [folder / name for name in names if name[0] != "." and name.lower() not in _CLUTTER]


def _split(paths: list[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """By a hash of each name, so the seed and the folder's location change nothing."""
    ranked = sorted(paths, key=lambda p: hashlib.sha256(os.fsencode(p.relative_to(root))).digest())
    count = max(round(len(paths) * _HELD_OUT_SHARE), 1) if len(paths) > 1 else 0
    return sorted(ranked[count:]), sorted(ranked[:count])
