"""Changing a store: the writer's lock, and retention."""

import contextlib
import os
import weakref
from collections.abc import Collection
from pathlib import Path

from snugfit.errors import SnapshotError, SnapshotStorageError, storage_errors
from snugfit.snapshots import files, runs
from snugfit.snapshots.catalog import Catalog
from snugfit.snapshots.files import LOCK_NAME, Entry
from snugfit.system import durable
from snugfit.system.forks import at_fork

_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def writing(directory: Path) -> contextlib.AbstractContextManager[None]:
    problem = f"The snapshot folder {directory} cannot be written"
    return storage_errors(problem, "The snapshots in it are as they were.", SnapshotStorageError)


class Store:
    """The right to write to a folder, until `close`. The kernel takes it back from a dead owner.

    The `catalog` of an earlier claim spares this one from reading the same manifests.
    """

    def __init__(self, directory: Path, catalog: Catalog | None = None) -> None:
        import fcntl  # not on every system, and those must get as far as a clear error

        self.directory, self.catalog = directory, catalog or Catalog(directory)
        durable.make_directory(directory)
        self._fd = fd = os.open(directory / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SnapshotError(
                f"Another writer is using {directory}. Stop that run, close its Snapshots, or "
                "choose another folder."
            ) from None
        _open_stores.add(self)
        self.catalog.expire()
        for name in os.listdir(directory):  # what a crash left
            stem = name.removesuffix(durable.PARTIAL_SUFFIX)
            if stem != name and (files.parse_name(stem) or files.COPY_NAME.fullmatch(stem)):
                os.unlink(directory / name)

    @property
    def is_held(self) -> bool:
        """Not after `close`, and not once someone has removed the folder."""
        return self.close.alive and os.fstat(self._fd).st_nlink > 0

    def drop(
        self, dropped: list[Entry], *, run: str | None = None, spared_bases: Collection[str] = ()
    ) -> None:
        """Drops these snapshots, and then each file that the others do not need.

        It is for a block of `catalog.changing`. With a `run`, what other runs saved is set aside.
        """
        catalog = self.catalog
        for entry in dropped:
            if run and (summary := catalog.summary(entry)) and summary.run != run:
                runs.set_aside(catalog, entry, summary)
        # A snapshot stops being one, durably, before anything that it needs may go.
        for entry in dropped:
            self.rename(entry, "reference")
            catalog.demote(entry)
        if dropped:
            durable.sync(self.directory)
        for holder in catalog.unneeded(spared_bases):
            (self.directory / catalog.remove(holder)).unlink(missing_ok=True)

    def rename(self, entry: Entry, role: str) -> None:
        if role != entry.role:
            os.rename(self.directory / entry.name, self.directory / entry._replace(role=role).name)


def _leave_locks_to_parent() -> None:
    """A loader's worker must not keep the store locked after the run has been killed."""
    for store in _open_stores:
        store.close()


at_fork(after_in_child=_leave_locks_to_parent)
