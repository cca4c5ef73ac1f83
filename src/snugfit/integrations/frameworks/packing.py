"""Keeps the large parts of checkpoints in a store of snapshots, beside their pointers.

A snapshot is durable before a pointer to it is written, and is freed only once no pointer is left.
The store's lock is held from the choice of a snapshot's number until its pointers exist, so no
other run replaces or frees it meanwhile.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import SnapshotError, StorageError, warn
from snugfit.integrations.frameworks.pointers import (
    STORE_NAME,
    TRAINER_PARTS,
    Pointer,
    pointers_into,
    read_pointer,
    stores_of,
)
from snugfit.integrations.frameworks.turns import turn_in
from snugfit.snapshots import files, linking, loading
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.exporting import save_with_torch
from snugfit.snapshots.files import LOCK_NAME
from snugfit.snapshots.reader import Snapshot, use_snapshot
from snugfit.snapshots.snapshots import Snapshots
from snugfit.snapshots.store import writing
from snugfit.system import durable

_Result = TypeVar("_Result")

# Kept between saves for their catalogs, or each rotation would read every manifest again.
_idle: dict[Path, Snapshots] = {}
_MAX_IDLE = 8


@contextlib.contextmanager
def packed(
    root: Path, parts: dict[str, Any], after: Path | None = None
) -> Iterator[dict[str, Pointer]]:
    """Saves the parts, and gives a pointer for each. The block writes those in `root`.

    A new store goes on from that of the Trainer's checkpoint `after`, whose files it links.
    There are no pointers if a snapshot cannot hold the parts: a plain checkpoint beats none.
    """
    pointers, token = {}, uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        try:
            if parts:
                directory = Pointer(next(iter(parts)), 0, token).store_in(root)
                snapshots = stack.enter_context(_snapshots_in(directory))
                with writing(directory), (catalog := snapshots._claim().catalog).changing():
                    number = max(catalog.snapshots, default=0) + 1
                    if source := after and _own_store(after):
                        linking.start_from(source, catalog)
                snapshots.save(number, parts | {"token": token})
                pointers = {part: Pointer(part, number, token) for part in parts}
        except StorageError:
            raise
        except SnapshotError as error:
            warn(f"The checkpoint in {root} is written as plain files. {error}")
        yield pointers


def free_unwanted(root: Path) -> None:
    """Frees the snapshots whose pointers are gone, and then their stores. If in doubt, nothing."""
    if not (shared := root / STORE_NAME).is_dir():
        return
    try:
        with turn_in(root):
            for directory in (*shared.glob("[0-9a-f]" * 32), shared):
                _free(root, directory)
    except (OSError, SnapshotError) as error:
        warn(f"The snapshots of deleted checkpoints in {root} cannot be freed yet: {error}")


def _free(root: Path, directory: Path) -> None:
    with _snapshots_in(directory) as snapshots:
        store = snapshots._claim()
        wanted = {each.number for each in pointers_into(root) if each.store_in(root) == directory}
        with (catalog := store.catalog).changing():
            store.drop([entry for entry in catalog.snapshots.values() if entry.step not in wanted])
        if catalog.entries:
            return
        (directory / LOCK_NAME).unlink()
    # FUSE and NFS keep the lock until it is closed. Other stores or files may be there too.
    with contextlib.suppress(OSError):
        directory.rmdir()


def _own_store(checkpoint: Path) -> Path | None:
    with contextlib.suppress(OSError, SnapshotError):
        for pointer in filter(None, (read_pointer(checkpoint / part) for part in TRAINER_PARTS)):
            return pointer.store_in(checkpoint)
    return None


@contextlib.contextmanager
def _snapshots_in(directory: Path) -> Iterator[Snapshots]:
    """It is not idle during the block, so a signal handler that saves meets the store's lock."""
    directory = directory.absolute()
    with _idle.pop(directory, None) or Snapshots(directory, keep=None) as snapshots:
        yield snapshots
    _idle[directory] = snapshots
    for oldest in list(_idle)[:-_MAX_IDLE]:
        _idle.pop(oldest, None)


def use_part(path: Path, pointer: Pointer, use: Callable[[Snapshot, Any], _Result]) -> _Result:
    """Calls `use` with the snapshot that a file points to, and with its part, not yet loaded."""

    def use_if_same(snapshot: Snapshot) -> list[_Result]:
        is_same = snapshot.state.get("token") == pointer.token
        return [use(snapshot, snapshot.state[pointer.part])] if is_same else []

    for store in (stores := stores_of(path, pointer)):
        steps = [entry.step for entry in files.snapshots_among(files.list_entries(store))]
        if pointer.number in steps and (
            results := use_snapshot(store, pointer.number, Bases(store, None), use_if_same)
        ):
            return results[0]
    raise SnapshotError(
        f"{path} points to a snapshot that is not in {stores[0]}. A checkpoint needs that folder: "
        "move them together, or call snugfit.unpack() on the checkpoint beforehand."
    )


def load_part(path: Path, pointer: Pointer) -> Any:
    """New data on the CPU. The random state is left alone, since that is the framework's job."""
    return use_part(path, pointer, loading.load)


def save_plain(data: Any, path: Path) -> None:
    """Straight to the drive. Lightning's own way gathers the whole file in memory first."""
    with durable.NewFile(path) as file:
        save_with_torch(data, file)
        file.commit()
