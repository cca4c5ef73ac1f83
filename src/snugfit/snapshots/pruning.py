"""Pruning a store by hand."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from snugfit.errors import SnapshotError
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.reader import open_snapshot
from snugfit.snapshots.records import DamagedError
from snugfit.snapshots.store import Store, writing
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
    with (
        writing(directory),
        contextlib.closing(Store(directory)) as store,
        store.catalog.changing(),
    ):
        return _prune(store, bases, keep, unpin, self_contained)


def _prune(
    store: Store, bases: Bases, keep: int | None, unpin: Collection[int], self_contained: bool
) -> list[int]:
    catalog, entries = store.catalog, files.list_entries(store.directory)
    snapshots = files.snapshots_among(entries)
    pinned = {entry.step: entry for entry in snapshots if entry.role == "pinned"}
    if strangers := sorted(set(unpin) - set(pinned)):
        raise SnapshotError(f"{store.directory} has no pinned snapshot of step {strangers[0]}.")
    unpinning = {pinned[step] for step in unpin}
    dropped = catalog.surplus(keep, unpinning)
    removed = sorted(set(dropped).intersection(snapshots))

    if removed:  # an older snapshot may be all that is left
        try:
            with open_snapshot(store.directory, entries, snapshots[-1], bases) as newest:
                newest.check(newest.manifest.chunks())
        except DamagedError as error:
            raise SnapshotError(
                f"The newest snapshot, of step {snapshots[-1].step}, is damaged: {error}. "
                "So nothing was removed."
            ) from error
    if self_contained:
        for entry in set(snapshots).difference(dropped):
            with contextlib.suppress(DamagedError):
                for base in files.read_manifest(store.directory, entry)[0].needs()[1]:
                    bases.take_in(base)
    store.drop(dropped)
    for entry in unpinning.difference(dropped):
        store.rename(entry, "snapshot")
    return [entry.step for entry in removed]
