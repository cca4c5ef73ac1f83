"""Tells the runs in one folder apart, so that none replaces or rotates out another's snapshots."""

import itertools
import os
import time
from pathlib import Path

from snugfit.snapshots.catalog import Catalog, Summary
from snugfit.snapshots.files import LOCK_NAME, Entry, list_entries
from snugfit.snapshots.linking import link_or_copy
from snugfit.snapshots.records import Manifest
from snugfit.system import durable

# The run and the step of the last snapshot in each folder, if this process has saved or read it.
_last_used: dict[Path, tuple[str, int]] = {}


class Run:
    """The run that one `Snapshots` saves for. Restoring or loading a snapshot continues its run."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._name: str | None = None

    def note(self, manifest: Manifest, is_last: bool = True) -> None:
        """This snapshot has been saved or restored."""
        self._name = manifest.run
        if is_last:
            _last_used[self._directory] = manifest.run, manifest.step

    def note_load(self, manifest: Manifest, is_last: bool) -> None:
        """A run that is under way may look at another's snapshot, and stays itself."""
        if self._name is None:
            self.note(manifest, is_last)

    def name_for(self, step: int) -> str:
        """A program may open the folder anew for each save. Unless its steps rise, it is new."""
        name, last_step = _last_used.get(self._directory, (None, 0))
        if name := self._name or (name if step > last_step else None):
            return name
        # The generators of `random`, NumPy and torch are the user's, and are seeded.
        return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"


def set_aside(catalog: Catalog, entry: Entry, summary: Summary) -> None:
    """Adds a snapshot, with all that it needs, to its run's own store inside this one.

    A store that a writer has opened may reuse the numbers of saves, so it is left alone.
    """
    names = (f"run-{summary.run}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    folders = (catalog.directory / name for name in names)
    folder = next(folder for folder in folders if not (folder / LOCK_NAME).exists())
    durable.make_directory(folder)
    present = {found.serial: found for found in list_entries(folder)}
    for holder in summary.needs.difference([entry.serial], present):
        if name := catalog.name_of(holder):
            target = (folder / name).with_suffix(".reference" if type(holder) is int else ".base")
            if not target.exists():
                link_or_copy(catalog.directory / name, target)
    durable.sync(folder)
    if earlier := present.get(entry.serial):
        os.rename(folder / earlier.name, folder / entry.name)
    else:
        link_or_copy(catalog.directory / entry.name, folder / entry.name)
    durable.sync(folder)


def set_aside_in(directory: Path) -> list[Path]:
    """The stores of other runs."""
    return sorted(path for path in directory.glob("run-*") if any(path.glob("*-step-*")))
