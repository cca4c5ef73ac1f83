"""`unpack`: a checkpoint as its framework would have written it."""

import functools
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import SnapshotError, SnapshotStorageError, SnugfitError, storage_errors, warn
from snugfit.integrations.frameworks import lightning_files
from snugfit.integrations.frameworks.packing import free_unwanted, load_part, save_plain, use_part
from snugfit.integrations.frameworks.pointers import (
    LIGHTNING,
    TRAINER_PARTS,
    WEIGHTS,
    Pointer,
    read_pointer,
)
from snugfit.integrations.frameworks.turns import turn_in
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
    unpack_files(_existing(checkpoint), weights_only)
    return checkpoint


def checkpoints_at(given: str) -> list[Path]:
    """That checkpoint, and if it is a folder, those in it that have pointers."""
    path = _existing(given)
    with storage_errors(f"{path} cannot be read", kind=SnapshotStorageError):
        inside = sorted(path.iterdir()) if path.is_dir() else []
        packed = [found for found in inside if os.access(found, os.R_OK) and _has_pointers(found)]
    return [path, *(found for found in packed if found.name not in TRAINER_PARTS)]


def _has_pointers(checkpoint: Path) -> bool:
    return any(map(read_pointer, (checkpoint, *(checkpoint / part for part in TRAINER_PARTS))))


def _existing(checkpoint: str | os.PathLike[str]) -> Path:
    path = Path(checkpoint).expanduser()
    if not (os.fspath(checkpoint) and path.exists()):
        raise SnapshotError(f"There is no checkpoint at {os.fspath(checkpoint)!r}.")
    return path


def unpack_files(
    checkpoint: Path, weights_only: bool | None, parts: Sequence[str] = TRAINER_PARTS
) -> list[Path]:
    """Returns the files that were pointers. `parts` names those of a Trainer's folder."""
    checkpoint = checkpoint.resolve()
    paths = [checkpoint / part for part in parts] if checkpoint.is_dir() else [checkpoint]
    with storage_errors(f"{checkpoint} cannot be unpacked", kind=SnapshotStorageError):
        if not any(map(read_pointer, paths)):
            return []
        with turn_in(checkpoint.parent):  # or a run might save here meanwhile, and be overwritten
            before = checkpoint.stat()
            pointers = {path: pointer for path in paths if (pointer := read_pointer(path))}
            try:
                for path, pointer in pointers.items():
                    _replace(path, pointer, weights_only)
                free_unwanted(checkpoint)  # a folder's own store
            finally:  # both frameworks tell the latest checkpoint by its time
                os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    return list(pointers)


def unpack_at_end(
    checkpoint: Path, weights_only: bool | None = None, parts: Sequence[str] = TRAINER_PARTS
) -> None:
    """As training ends. A failure must not take the trained model with it."""
    try:
        unpack_files(checkpoint, weights_only, parts)
    except (SnugfitError, pickle.UnpicklingError) as error:
        warn(f"{checkpoint} needs snugfit.unpack() before other code can read it. {error}")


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
