"""The small files that stand in for a checkpoint's large ones, under the same names.

A framework lists, rotates and links them as it would the real files. So they are also the one
record of which snapshots are still wanted.
"""

import json
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import SnapshotError
from snugfit.system.durable import NewFile
from snugfit.units import KIB

# The parts of a snapshot. Trainer's are named for their files, in a checkpoint's folder.
WEIGHTS, OPTIMIZER, LIGHTNING = "model.safetensors", "optimizer.pt", "lightning"

# Trainer does not upload a name that starts with an underscore.
STORE_NAME = "_snugfit-snapshots"

_LAST_LINE = re.compile(rb"\nsnugfit pointer (\d{1,9}): ([^\n]*)\n\Z")
_FIELDS = re.compile(r"(model\.safetensors|optimizer\.pt|lightning) (\d{1,18}) ([0-9a-f]{32})")
_VERSION = 1

# A loader that knows nothing of pointers must fail, and these make its error say what to do:
# a safetensors header that is only text, and a pickle that asks for a name that does not exist.
_ADVICE = json.dumps("This file points to a snapshot. Call snugfit.unpack() on its checkpoint.")
_SAFETENSORS_START = len(_ADVICE).to_bytes(8, "little") + _ADVICE.encode()
_PICKLE_START = b"csnugfit\nunpack_must_be_called_on_this_checkpoint_first\n"


class Pointer(NamedTuple):
    part: str
    number: int  # the snapshot's step in its store. One step of training may be saved many times
    token: str  # random, and in the snapshot too, so that another run's is never taken for it


def write_pointer(path: Path, pointer: Pointer) -> None:
    start = _SAFETENSORS_START if pointer.part == WEIGHTS else _PICKLE_START
    line = f"\nsnugfit pointer {_VERSION}: {pointer.part} {pointer.number} {pointer.token}\n"
    with NewFile(path) as file:
        file.write(start + line.encode())
        file.commit()


def read_pointer(path: Path) -> Pointer | None:
    """None if the path is anything else, or nothing."""
    try:
        status = path.stat()
        is_small_file = stat.S_ISREG(status.st_mode) and status.st_size < KIB
        data = path.read_bytes() if is_small_file else b""
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not data.startswith((_SAFETENSORS_START, _PICKLE_START)):
        return None
    line = _LAST_LINE.search(data)
    if line and int(line[1]) != _VERSION:
        raise SnapshotError(f"{path} was written by a later snugfit. Upgrade snugfit.")
    if not (fields := line and _FIELDS.fullmatch(line[2].decode(errors="replace"))):
        raise SnapshotError(f"{path} is damaged. Use another checkpoint.")
    return Pointer(fields[1], int(fields[2]), fields[3])


def store_of(path: Path, pointer: Pointer) -> Path:
    """The store lies beside a checkpoint, which is a file for Lightning and else a folder."""
    file = path.resolve()
    checkpoint = file if pointer.part == LIGHTNING else file.parent
    return checkpoint.parent / STORE_NAME


def pointers_under(root: Path) -> list[Pointer]:
    """Those of every checkpoint in this folder, whatever it has been renamed to."""
    ours = [path for path in root.iterdir() if os.access(path, os.R_OK)]  # not `lost+found`
    paths = [file for path in ours for file in (path, path / WEIGHTS, path / OPTIMIZER)]
    return [pointer for path in paths if (pointer := read_pointer(path))]
