"""Keeps the large parts of checkpoints in a store of snapshots beside them.

A snapshot is durable before a pointer to it is written, and is freed only once no pointer is left.
The store's lock is held from a save until its pointers exist, so no other run frees it meanwhile.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import SnapshotError, StorageError, warn
from snugfit.integrations.frameworks.pointers import STORE_NAME, Pointer, pointers_under, store_of
from snugfit.snapshots import files, loading
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.exporting import save_with_torch
from snugfit.snapshots.reader import Snapshot, use_snapshot
from snugfit.snapshots.snapshots import Snapshots
from snugfit.snapshots.store import Store
from snugfit.system import durable

_Result = TypeVar("_Result")


@contextlib.contextmanager
def packed(root: Path, parts: dict[str, Any]) -> Iterator[dict[str, Pointer]]:
    """Saves the parts, and gives a pointer for each. The block writes those under `root`.

    It gives none if a snapshot cannot hold the parts. A plain checkpoint is better than none.
    """
    pointers = {}
    with Snapshots(root / STORE_NAME, keep=None) as snapshots:
        if parts:
            number, token = max(snapshots.steps(), default=0) + 1, uuid.uuid4().hex
            try:
                snapshots.save(number, parts | {"token": token})
                pointers = {part: Pointer(part, number, token) for part in parts}
            except StorageError:
                raise
            except SnapshotError as error:
                warn(f"Checkpoints in {root} are written as plain files. {error}")
        yield pointers
    free_unwanted(root)


def free_unwanted(root: Path) -> None:
    """Frees the snapshots whose checkpoints are gone. If in doubt, it frees nothing."""
    if not (root / STORE_NAME).is_dir():
        return
    try:
        with contextlib.closing(Store(root / STORE_NAME)) as store:
            wanted = {pointer.number for pointer in pointers_under(root)}
            saved = files.snapshots_among(files.list_entries(store.directory))
            if (staying := [entry for entry in saved if entry.step in wanted]) != saved:
                store.prune(staying)
    except (OSError, SnapshotError) as error:
        warn(f"The snapshots of deleted checkpoints in {root} cannot be freed yet: {error}")


def use_part(path: Path, pointer: Pointer, use: Callable[[Snapshot, Any], _Result]) -> _Result:
    """Calls `use` with the snapshot that a file points to, and with its part, not yet loaded."""
    store = store_of(path, pointer)
    missing = SnapshotError(
        f"{path} points to a snapshot that is not in {store}. A checkpoint needs that folder "
        "beside it: move them together, or call snugfit.unpack() on the checkpoint beforehand."
    )

    def use_if_same(snapshot: Snapshot) -> list[_Result]:
        if snapshot.state.get("token") != pointer.token:
            raise missing
        return [use(snapshot, snapshot.state[pointer.part])]

    steps = [entry.step for entry in files.snapshots_among(files.list_entries(store))]
    if pointer.number in steps and (
        results := use_snapshot(store, pointer.number, Bases(store, None), use_if_same)
    ):
        return results[0]
    raise missing


def load_part(path: Path, pointer: Pointer) -> Any:
    """New data on the CPU. The random state is left alone, since that is the framework's job."""
    return use_part(path, pointer, loading.load)


def save_plain(data: Any, path: Path) -> None:
    """Straight to the drive. Lightning's own way gathers the whole file in memory first."""
    durable.make_directory(path.parent)
    with durable.NewFile(path) as file:
        save_with_torch(data, file)
        file.commit()
