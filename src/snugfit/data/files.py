"""Finding and opening users' files, and telling what they are by their names."""

import os
import stat
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from snugfit.errors import DataError
from snugfit.units import MIB

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")  # the last three get advice
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = DELIMITED_SUFFIXES + JSON_SUFFIXES + WORKBOOK_SUFFIXES + COLUMNAR_SUFFIXES
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")

# A packed file may expand to so many bytes, and so many times its own.
_FREE_BYTES, _MAX_EXPANSION = 256 * MIB, 200

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
_SIDECAR_STEMS = {"readme", "license", "licence", "copying", "citation"}
_SIDECAR_STEMS |= {"dataset_info", "dataset_infos", "dataset_dict", "dataset-metadata"}
_SIDECAR_STEMS |= {"sample_submission", "samplesubmission"}


def is_image(name: Path | str) -> bool:
    return str(name).lower().endswith(IMAGE_SUFFIXES)


def is_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES and not is_sidecar(path)


def is_packed(path: Path) -> bool:
    """Or in any other format that is not plain text, by its name."""
    return path.suffix.lower() in (".gz", *WORKBOOK_SUFFIXES, *COLUMNAR_SUFFIXES)


def is_text(path: Path) -> bool:
    return suffix_of(path) in TEXT_SUFFIXES and not is_sidecar(path)


def is_sidecar(path: Path) -> bool:
    """Whether it describes the data instead of holding it."""
    if path.name == "state.json":
        return os.path.exists(path.with_name("dataset_info.json"))
    return stem_of(path) in _SIDECAR_STEMS


def suffix_of(path: Path) -> str:
    """In lower case, and before any `.gz`."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def stem_of(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[0]


def require_modest(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > _FREE_BYTES + _MAX_EXPANSION * packed_bytes:
        raise DataError(
            f"{shown(path)} expands past the limit of {_FREE_BYTES // MIB} MiB and "
            f"{_MAX_EXPANSION} times its size. If it is sound, save it as plain CSV or JSON Lines."
        )


def shown(path: Path | str) -> str:
    """A name that can be printed, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def open_file(path: Path) -> BinaryIO:
    try:
        # Without O_NONBLOCK, opening a pipe waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError as error:
        raise DataError(f"{shown(path)} does not exist.") from error
    except OSError as error:
        raise DataError(f"{shown(path)} cannot be opened: {error.strerror}.") from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise DataError(
            f"{shown(path)} is not a regular file. Data is read more than once, so save it as one."
        )
    return open(descriptor, "rb")


def entries(folder: Path) -> Iterator[Path]:
    """In order of name, without hidden files and what desktops and archivers leave behind."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise DataError(f"{shown(folder)} cannot be listed: {error.strerror}.") from error
    for name in names:
        if not name.startswith((".", "~$")) and name.lower() not in _CLUTTER:
            yield folder / name


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if os.path.isdir(entry)]


def walk(folder: Path) -> Iterator[Path]:
    """The files at any depth. Links are followed, except up the tree or to a folder seen before."""
    visited = {os.path.realpath(above) for above in (folder, *folder.absolute().parents)}
    pending = [entries(folder)]
    while pending:
        entry = next(pending[-1], None)
        if entry is None:
            pending.pop()
        elif not os.path.isdir(entry):
            yield entry
        elif (real := os.path.realpath(entry)) not in visited:
            visited.add(real)
            pending.append(entries(entry))


class PackedPaths:
    """A list of paths in one buffer. The folder that they share is kept once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._prefix = os.path.join(os.fsencode(root), b"")
        self._bytes = bytearray()
        self._ends = array("Q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Path:
        name = bytes(self._bytes[self._ends[index] : self._ends[index + 1]])
        return self._root / os.fsdecode(name)

    def append(self, path: Path) -> None:
        name = os.fsencode(path)
        if name.startswith(self._prefix):
            name = name[len(self._prefix) :]
        elif self._root != Path():
            name = os.fsencode(path.absolute())
        self._bytes += name
        self._ends.append(len(self._bytes))
