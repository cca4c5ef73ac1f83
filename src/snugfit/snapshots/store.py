"""Changing a store: the writer's lock, retention, and taking the bases in."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from snugfit.errors import SnapshotError, SnapshotStorageError
from snugfit.snapshots import files, lineage
from snugfit.snapshots.bases import COPY_NAME, Bases, copy_name, read_blocks
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import Base, DamagedError, Manifest
from snugfit.system import durable
from snugfit.system.forks import at_fork

_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


@contextlib.contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotStorageError(
            f"The snapshot folder {directory} cannot be written: {error.strerror or error}. "
            "The snapshots in it are as they were."
        ) from error


def kept(entries: list[Entry], keep: int | None) -> list[Entry]:
    """The last `keep` snapshots to be saved, and every pinned one."""
    snapshots = files.snapshots_among(entries)
    recent = snapshots[-keep:] if keep else snapshots
    return [entry for entry in snapshots if entry.role == "pinned" or entry in recent]


class Store:
    """The right to write to a folder, until `close`. The kernel takes it back from a dead owner."""

    def __init__(self, directory: Path) -> None:
        import fcntl  # not on every system, and those must get as far as a clear error

        self.directory = directory
        self._needs: dict[int, tuple[set[int], set[Base]]] = {}  # by serial; files never change
        self._successors_need: dict[int, tuple[int, ...]] = {}
        durable.make_directory(directory)
        self._fd = fd = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o666)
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
        for name in os.listdir(directory):  # what a crash left
            stem = name.removesuffix(durable.PARTIAL_SUFFIX)
            if stem != name and (files.parse_name(stem) or COPY_NAME.fullmatch(stem)):
                os.unlink(directory / name)

    @property
    def is_held(self) -> bool:
        """Not after `close`, and not once someone has removed the folder."""
        return self.close.alive and os.fstat(self._fd).st_nlink > 0

    def note(self, manifest: Manifest) -> None:
        """Spares `prune` reading this manifest."""
        self._needs[manifest.serial] = manifest.needs()
        self._successors_need[manifest.serial] = lineage.after(manifest)[1]

    def prune(self, staying: list[Entry]) -> None:
        """Drops every other snapshot, and then each file that those staying do not need."""
        entries = files.list_entries(self.directory)
        serials, bases, unknown_below = self._needed_by(staying)
        dropped = [entry for entry in entries if entry not in staying]
        # A snapshot stops being one, durably, before anything that it needs may go.
        for entry in dropped:
            self.rename(entry, "reference")
        if dropped:
            durable.sync(self.directory)
        for entry in dropped:
            if entry.serial not in serials and entry.serial > unknown_below:
                os.unlink(self.directory / entry._replace(role="reference").name)
        copies = {copy_name(base) for base in bases}
        for name in os.listdir(self.directory):
            if COPY_NAME.fullmatch(name) and name not in copies and not unknown_below:
                os.unlink(self.directory / name)

    def rename(self, entry: Entry, role: str) -> None:
        if role != entry.role:
            os.rename(self.directory / entry.name, self.directory / entry._replace(role=role).name)

    def take_in_bases(self, staying: list[Entry], bases: Bases) -> None:
        """Copies the bases of these snapshots into the folder."""
        for base in self._needed_by(staying)[1]:
            source, copy = bases.locate(base), self.directory / copy_name(base)
            if source != copy:
                with durable.NewFile(copy) as file:
                    for block in read_blocks(source):
                        file.write(block)
                    file.commit()

    def _needed_by(self, staying: list[Entry]) -> tuple[set[int], set[Base], int]:
        """Saves and bases, and the newest snapshot whose needs cannot be read, or 0."""
        serials: set[int] = set()
        bases: set[Base] = set()
        unknown_below = 0
        for entry in staying:
            try:
                if entry.serial not in self._needs:
                    self.note(files.read_manifest(self.directory, entry)[0])
            except DamagedError:  # the drive may yet give it back
                unknown_below = entry.serial
                continue
            serials |= self._needs[entry.serial][0]
            bases |= self._needs[entry.serial][1]
        if staying:
            serials.update(self._successors_need.get(staying[-1].serial, ()))
        return serials, bases, unknown_below


def _leave_locks_to_parent() -> None:
    """A loader's worker must not keep the store locked after the run has been killed."""
    for store in _open_stores:
        store.close()


at_fork(after_in_child=_leave_locks_to_parent)
