"""Gives a store's files a name in a second store. They are never changed, so two can share them."""

import errno
import os
import shutil
from pathlib import Path

from snugfit.errors import SnapshotError
from snugfit.snapshots import files
from snugfit.snapshots.catalog import Catalog
from snugfit.system import durable
from snugfit.units import MIB


def link_or_copy(source: Path, target: Path) -> None:
    """A copy is for file systems without hard links, such as exFAT."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.EEXIST:
            raise
        with open(source, "rb") as file, durable.NewFile(target) as copy:
            shutil.copyfileobj(file, copy, MIB)
            copy.commit()


def start_from(source: Path, catalog: Catalog) -> None:
    """Lets the first save in an empty store be coded against the last one in another.

    Where files cannot be linked, that save stands alone: copies would cost more than deltas save.
    """
    linked = []
    try:
        for entry in files.list_entries(source):
            reference = entry._replace(role="reference")
            os.link((source / entry.name).resolve(), catalog.directory / reference.name)
            linked.append(reference)
    except (OSError, SnapshotError):
        for reference in linked:
            (catalog.directory / reference.name).unlink()
        return
    for reference in linked:
        catalog.add(reference)
