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
TRAINER_PARTS = WEIGHTS, OPTIMIZER

# Trainer does not upload a name that starts with an underscore.
STORE_NAME = "_snugfit-snapshots"

_LAST_LINE = re.compile(rb"\nsnugfit pointer (\d{1,9}): ([^\n]*)\n\Z")
_FIELDS = re.compile(r"(model\.safetensors|optimizer\.pt|lightning) (\d{1,18}) ([0-9a-f]{32})")
_VERSION = 2

# A loader that knows nothing of pointers must fail, and these make its error say what to do:
# a safetensors header that is only text, and a pickle that asks for a name that does not exist.
_ADVICE = json.dumps("This file points to a snapshot. Call snugfit.unpack() on its checkpoint.")
_SAFETENSORS_START = len(_ADVICE).to_bytes(8, "little") + _ADVICE.encode()
_PICKLE_START = b"csnugfit\nunpack_must_be_called_on_this_checkpoint_first\n"


class Pointer(NamedTuple):
    part: str
    number: int  # the snapshot's step in its store. One step of training may be saved many times
    token: str  # random, and in the snapshot too, so that another run's is never taken for it
    version: int = _VERSION

    def store_in(self, folder: Path) -> Path:
        """A Trainer's checkpoint has its own, so a copy of it over another mixes no files."""
        is_shared = self.part == LIGHTNING or self.version == 1
        return folder / STORE_NAME if is_shared else folder / STORE_NAME / self.token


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
    if line and int(line[1]) > _VERSION:
        raise SnapshotError(f"{path} was written by a later snugfit. Upgrade snugfit.")
    if not (line and (fields := _FIELDS.fullmatch(line[2].decode(errors="replace")))):
        raise SnapshotError(f"{path} is damaged. Use another checkpoint.")
    return Pointer(fields[1], int(fields[2]), fields[3], int(line[1]))


def stores_of(path: Path, pointer: Pointer) -> list[Path]:
    """Where its snapshot may be. A link may lead to the checkpoint, or into a cache of files."""
    folders = dict.fromkeys((path.resolve().parent, path.parent.resolve()))
    return [pointer.store_in(each.parent if _points_up(pointer) else each) for each in folders]


def pointers_into(root: Path) -> list[Pointer]:
    """All that use a store in this folder, whatever they have been renamed to."""
    paths = list(root.iterdir())
    folders = [path for path in paths if os.access(path, os.X_OK)]  # not `lost+found`
    inner = map(read_pointer, (folder / name for folder in folders for name in TRAINER_PARTS))
    return [*filter(None, map(read_pointer, paths)), *filter(_points_up, filter(None, inner))]


def _points_up(pointer: Pointer) -> bool:
    """In version 1, Trainer's checkpoints share a store that lies beside their folders."""
    return pointer.version == 1 and pointer.part != LIGHTNING
