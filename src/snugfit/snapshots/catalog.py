"""What the writer knows of its folder, so that a save takes no longer as the snapshots add up."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.snapshots import files, lineage
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import DamagedError, Manifest


class Summary(NamedTuple):
    """What retention needs of a manifest."""

    run: str
    needs: frozenset[int | str]  # the serials of saves, and the hashes of bases
    next_needs: tuple[int, ...]  # the saves that the one after it is coded against

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        serials, bases = manifest.needs()
        needs = frozenset[int | str]({*serials, *(base.sha256 for base in bases)})
        return cls(manifest.run, needs, lineage.after(manifest)[1])


class Catalog:
    """A store's entries. Only the holder of the store's lock uses it, inside `changing`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._summaries: dict[int, Summary] = {}  # by serial; a save's manifest never changes
        self._newest: tuple[int, tuple[int, ...] | None] | None = None  # its serial and stamp
        self._folder_stamp: tuple[int, ...] | None = None  # as the last change left it
        self._clear()

    def expire(self) -> None:
        """Another writer may have been here."""
        self._folder_stamp = None

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Lists the folder first, unless it is just as the last block that succeeded left it."""
        if not self._folder_stamp or self._folder_stamp != _stamp(self.directory):
            self._list()
        self.expire()
        yield
        newest = next(reversed(self.entries), None)
        self._newest = None if newest is None else (newest, self._file_stamp(newest))
        self._folder_stamp = _stamp(self.directory)

    def add(self, entry: Entry, manifest: Manifest | None = None) -> None:
        """A later save than all others."""
        self.entries[entry.serial] = entry
        if manifest:
            self._summaries[entry.serial] = Summary.of(manifest)
        if entry.role == "reference":
            self._references.add(entry.serial)
            return
        if replaced := self.snapshots.pop(entry.step, None):
            self._replaced.add(replaced)
        self.snapshots[entry.step] = entry
        self._uncounted.add(entry)
        if entry.role != "pinned":
            self._unpinned.add(entry)

    def demote(self, entry: Entry) -> None:
        """A snapshot has become a reference."""
        if self.snapshots.get(entry.step) == entry:
            del self.snapshots[entry.step]
        if entry not in self._uncounted:
            self._users.subtract(self._summaries[entry.serial].needs)
        for group in (self._replaced, self._unpinned, self._uncounted):
            group.discard(entry)
        self.entries[entry.serial] = entry._replace(role="reference")
        self._references.add(entry.serial)

    def name_of(self, holder: int | str) -> str | None:
        """The file of a save, or the copy of a base, if it is here."""
        if isinstance(holder, str):
            return files.copy_name(holder) if holder in self.copies else None
        return self.entries[holder].name if holder in self.entries else None

    def remove(self, holder: int | str) -> str:
        """Forgets a reference or the copy of a base, and returns its file's name."""
        del self._users[holder]
        if isinstance(holder, str):
            self.copies.remove(holder)
            return files.copy_name(holder)
        self._references.remove(holder)
        self._summaries.pop(holder, None)
        return self.entries.pop(holder).name

    def surplus(self, keep: int | None, unpinning: Collection[Entry] = ()) -> list[Entry]:
        """The snapshots that have been replaced, and the unpinned ones before the last `keep`."""
        if keep is None:
            return sorted(self._replaced)
        recent = itertools.islice(reversed(self.snapshots.values()), keep)
        return sorted(self._unpinned.union(unpinning).difference(recent) | self._replaced)

    def summary(self, entry: Entry) -> Summary | None:
        """None if its manifest cannot be read. The drive may yet give it back."""
        if entry.serial not in self._summaries:
            with contextlib.suppress(DamagedError):
                manifest, _ = files.read_manifest(self.directory, entry)
                self._summaries[entry.serial] = Summary.of(manifest)
        return self._summaries.get(entry.serial)

    def unneeded(self, spared_bases: Collection[str]) -> set[int | str]:
        """The references and the copies of bases that no snapshot needs, nor the next save."""
        holders: set[int | str] = {*self._references, *self.copies.difference(spared_bases)}
        if not holders:
            return holders
        for entry in list(self._uncounted):
            if summary := self.summary(entry):
                self._users.update(summary.needs)
                self._uncounted.remove(entry)
        if self._uncounted:  # a snapshot that cannot be read may need any base and any earlier save
            unknown = max(self._uncounted).serial
            holders = {holder for holder in holders if isinstance(holder, int) and holder > unknown}
        last = next(reversed(self.snapshots.values()), None)
        next_needs = summary.next_needs if last and (summary := self.summary(last)) else ()
        return {holder for holder in holders.difference(next_needs) if not self._users[holder]}

    def _clear(self) -> None:
        self.entries: dict[int, Entry] = {}  # by serial, oldest first
        self.snapshots: dict[int, Entry] = {}  # by step, oldest first
        self.copies: set[str] = set()  # of bases, by hash
        self._references: set[int] = set()
        self._replaced: set[Entry] = set()  # by a later save of their step, and not yet demoted
        self._unpinned: set[Entry] = set()
        self._users: Counter[int | str] = Counter()  # how many snapshots need each save and base
        self._uncounted: set[Entry] = set()  # the snapshots that `_users` leaves out

    def _list(self) -> None:
        self._clear()
        for entry in files.list_entries(self.directory):
            self.add(entry)
        self.copies.update(path.stem for path in files.list_copies(self.directory))
        # A serial is used again only once its save and all later ones have been deleted.
        newest, stamp = self._newest or (0, None)
        trusted = newest if stamp and stamp == self._file_stamp(newest) else 0
        self._summaries = {
            serial: summary
            for serial, summary in self._summaries.items()
            if serial <= trusted and serial in self.entries
        }

    def _file_stamp(self, serial: int) -> tuple[int, ...] | None:
        entry = self.entries.get(serial)
        return _stamp(self.directory / entry.name) if entry else None


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
