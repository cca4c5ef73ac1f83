"""Pruning a store by hand."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from snugfit.errors import SnapshotError
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.reader import open_snapshot
from snugfit.snapshots.records import DamagedError
from snugfit.snapshots.store import Store, kept, writing
from snugfit.snapshots.survey import require_snapshots


def prune(
    directory: Path,
    bases: Bases,
    *,
    keep: int | None = None,
    unpin: Collection[int] = (),
    self_contained: bool = False,
) -> list[int]:
    """Returns the steps that were removed."""
    require_snapshots(directory, files.list_entries(directory))
    with writing(directory), contextlib.closing(Store(directory)) as store:
        return _prune(store, bases, keep, unpin, self_contained)


def _prune(
    store: Store, bases: Bases, keep: int | None, unpin: Collection[int], self_contained: bool
) -> list[int]:
    entries = files.list_entries(store.directory)
    snapshots = files.snapshots_among(entries)
    if strangers := sorted(set(unpin) - {e.step for e in snapshots if e.role == "pinned"}):
        raise SnapshotError(f"{store.directory} has no pinned snapshot of step {strangers[0]}.")
    unpinned = {e: e._replace(role="snapshot") if e.step in unpin else e for e in snapshots}
    staying = kept(list(unpinned.values()), keep)
    removed = [entry.step for entry in snapshots if unpinned[entry] not in staying]

    if removed:  # an older snapshot may be all that is left
        try:
            with open_snapshot(store.directory, entries, snapshots[-1], bases) as newest:
                newest.check(newest.manifest.chunks())
        except DamagedError as error:
            raise SnapshotError(
                f"The newest snapshot, of step {snapshots[-1].step}, is damaged: {error}. "
                "So nothing was removed."
            ) from error
    for entry, renamed in unpinned.items():
        store.rename(entry, renamed.role)
    if self_contained:
        store.take_in_bases(staying, bases)
    store.prune(staying)
    return removed
