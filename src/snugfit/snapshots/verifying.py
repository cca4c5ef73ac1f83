"""Checks every byte of a store, decodes every snapshot, and mends files. It needs no torch."""

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.snapshots import files
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.chunks import ChunkReader
from snugfit.snapshots.files import Entry
from snugfit.snapshots.reader import Snapshot, open_snapshot
from snugfit.snapshots.records import Chunk, DamagedError
from snugfit.snapshots.store import Store, writing
from snugfit.snapshots.stored import StoredFile, reading
from snugfit.snapshots.survey import require_snapshots


@dataclass(frozen=True)
class Verdict:
    problems: dict[int, str | None]  # by step: why the snapshot cannot be loaded
    # Beyond repair, and not the problem of any snapshot.
    other_damage: list[str] = field(default_factory=list)
    # By file: where the damage that parity makes up for begins.
    repairable: dict[str, list[int]] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return not (any(self.problems.values()) or self.other_damage or self.repairable)


def verify(directory: Path, bases: Bases) -> Verdict:
    # A writer may outpace this, so what has been checked is not checked again.
    return files.with_listing(directory, functools.partial(_verify, directory, bases, set(), set()))


def mend(directory: Path) -> list[str]:
    """Rewrites each damaged file that its parity can repair, and returns their names."""
    require_snapshots(directory, files.list_entries(directory))
    mended = []
    with writing(directory), contextlib.closing(Store(directory)):
        saves = [directory / entry.name for entry in files.list_entries(directory)]
        for path in (*saves, *files.list_copies(directory)):
            with contextlib.suppress(DamagedError):  # `verify` tells of what is beyond repair
                if _repairable_damage(path):
                    with StoredFile(path) as file:
                        file.copy_to(path)
                    mended.append(path.name)
    return mended


def _verify(
    directory: Path, bases: Bases, whole: set[int], decoded: set[Chunk], entries: list[Entry]
) -> Verdict:
    snapshots = set(require_snapshots(directory, entries))
    verdict = Verdict(dict.fromkeys(entry.step for entry in sorted(snapshots)))

    def check_blocks(path: Path) -> None:
        if offsets := _repairable_damage(path):
            verdict.repairable[path.name] = offsets

    for path in files.list_copies(directory):
        try:
            check_blocks(path)
            with reading(path.name), StoredFile(path) as file:
                if bases.sha256(file) != path.stem:
                    raise DamagedError("it does not have that hash")
        except DamagedError as error:
            if path.exists():
                verdict.other_damage.append(str(error))

    for entry in reversed(entries):
        if entry.serial in whole:
            continue
        is_loadable = False
        try:
            if entry in snapshots:
                with open_snapshot(directory, entries, entry, bases) as snapshot:
                    arrays = [a for a in snapshot.manifest.arrays if not decoded >= {*a.chunks}]
                    snapshot.read((array, lambda start, data: None) for array in arrays)
                    decoded.update(chunk for array in arrays for chunk in array.chunks)
                is_loadable = True
            else:
                with ChunkReader(directory, {entry.serial: entry}, bases) as chunks:
                    manifest = chunks.manifest(entry)
                    Snapshot(manifest, chunks).check(manifest.own_chunks())
            check_blocks(directory / entry.name)
            if entry.name not in verdict.repairable:
                whole.add(entry.serial)
        except (DamagedError, BaseError) as error:
            files.require_unchanged(directory, entries)
            if entry in snapshots and not is_loadable:
                verdict.problems[entry.step] = str(error)
            else:
                verdict.other_damage.append(str(error))
    return verdict


def _repairable_damage(path: Path) -> list[int]:
    with reading(path.name), StoredFile(path) as file:
        file.check()
        return sorted(file.repaired)
