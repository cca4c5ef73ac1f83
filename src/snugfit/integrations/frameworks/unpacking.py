"""`unpack`: a checkpoint as its framework would have written it."""

import functools
import os
import pickle
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import SnapshotError, SnapshotStorageError, warn
from snugfit.integrations.frameworks import lightning_files
from snugfit.integrations.frameworks.packing import load_part, save_plain, use_part
from snugfit.integrations.frameworks.pointers import (
    LIGHTNING,
    OPTIMIZER,
    WEIGHTS,
    Pointer,
    read_pointer,
)
from snugfit.snapshots.exporting import write_safetensors
from snugfit.snapshots.reader import Snapshot
from snugfit.system.durable import NewFile

_Path = TypeVar("_Path", bound=str | os.PathLike[str])


def unpack(checkpoint: _Path, *, weights_only: bool | None = None) -> _Path:
    """Makes an attached trainer's checkpoint a plain one, in place, and returns the same path.

        model = AutoModel.from_pretrained(snugfit.unpack("run/checkpoint-500"))
        module = MyModule.load_from_checkpoint(snugfit.unpack("run/last.ckpt"))

    It then needs neither snugfit nor its snapshot. One that is plain already is left as it is.
    `weights_only` is as for `load_from_checkpoint`: a Lightning checkpoint has a pickled part.
    """
    given: str | os.PathLike[str] = checkpoint
    path = Path(given).expanduser().resolve()
    if not (os.fspath(given) and path.exists()):
        raise SnapshotError(f"There is no checkpoint at {os.fspath(given)!r}.")
    for file in (path / WEIGHTS, path / OPTIMIZER) if path.is_dir() else (path,):
        _unpack_file(file, path, weights_only)
    return checkpoint


def unpack_best(file: Path, checkpoint: Path, weights_only: bool | None = None) -> None:
    """As training ends. A failure must not take the trained model with it."""
    try:
        _unpack_file(file, checkpoint, weights_only)
    except (SnapshotError, pickle.UnpicklingError) as error:
        warn(f"The best checkpoint needs snugfit.unpack() before other code can read it. {error}")


def _unpack_file(file: Path, checkpoint: Path, weights_only: bool | None) -> None:
    try:
        if pointer := read_pointer(file):
            before = checkpoint.stat()
            _replace(file, pointer, weights_only)
            # Both frameworks tell the latest checkpoint by its time.
            os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError as error:
        raise SnapshotStorageError(f"{file} cannot be unpacked: {error.strerror}.") from error


def _replace(path: Path, pointer: Pointer, weights_only: bool | None) -> None:
    if pointer.part == WEIGHTS:
        use_part(path, pointer, functools.partial(_write_weights, path))
    elif pointer.part == LIGHTNING:
        save_plain(lightning_files.load_packed(path, pointer, weights_only), path)
    else:
        save_plain(load_part(path, pointer), path)


def _write_weights(path: Path, snapshot: Snapshot, part: Any) -> None:
    wanted = {key: value for key, value in part["state"].items() if key not in part["omitted"]}
    with NewFile(path) as file:
        write_safetensors(snapshot, wanted, file, with_step=False)  # it only counts saves
        file.commit()
