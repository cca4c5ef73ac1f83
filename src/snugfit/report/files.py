"""Writes a report's text as it is made, to a file that is whole or else absent."""

import os
from collections.abc import Iterable
from pathlib import Path

from snugfit.errors import StorageError
from snugfit.system.durable import NewFile, make_directory
from snugfit.units import KIB

_BUFFER_BYTES = 64 * KIB


def write_text(path: str | os.PathLike[str], pieces: Iterable[str]) -> None:
    try:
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
    except OSError as error:
        raise StorageError(
            f"Writing {os.fspath(path)} failed: {error.strerror or error}. Free some space, or "
            "choose another folder."
        ) from error
