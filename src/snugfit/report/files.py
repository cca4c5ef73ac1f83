"""Puts a run's files in place: whole or else absent, and never over those of an earlier run."""

import itertools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from snugfit.errors import StorageError, storage_errors
from snugfit.system.durable import NewFile, make_directory
from snugfit.units import KIB

_BUFFER_BYTES = 64 * KIB


def put_aside(path: Path, to: Path) -> None:
    """What is there already gets the lowest free number, as `model.previous-1`."""
    if os.path.lexists(to):
        stem, suffix = (to.stem, to.suffix) if to.suffix == path.suffix else (to.name, "")
        numbered = (to.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(1))
        to.rename(next(each for each in numbered if not os.path.lexists(each)))
    path.rename(to)


def writing(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    advice = "Free some space, or choose another folder."
    return storage_errors(f"Writing {os.fspath(path)} failed", advice)


def write_text(path: str | os.PathLike[str], pieces: Iterable[str]) -> None:
    with writing(path):
        target = Path(os.path.realpath(path))  # a link stays a link
        if target.exists() and not target.is_file():
            raise StorageError(f"{target} is a folder or a device. Name a file to write.")
        make_directory(target.parent)
        with NewFile(target) as file:
            buffer = bytearray()
            for piece in pieces:
                buffer += piece.encode()
                if len(buffer) >= _BUFFER_BYTES:
                    file.write(bytes(buffer))
                    buffer.clear()
            file.write(bytes(buffer))
            file.commit()
