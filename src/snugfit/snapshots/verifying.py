"""Checks every byte of a store, and decodes every snapshot. It needs no torch."""

import functools
from dataclasses import dataclass
from pathlib import Path

from snugfit.snapshots import files
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.chunks import ChunkReader
from snugfit.snapshots.files import Entry
from snugfit.snapshots.reader import Snapshot, open_snapshot
from snugfit.snapshots.records import Chunk, DamagedError
from snugfit.snapshots.survey import require_snapshots


@dataclass(frozen=True)
class Verdict:
    problems: dict[int, str | None]  # by step
    other_damage: list[str]  # in files that are no snapshots themselves

    @property
    def whole(self) -> bool:
        return not any(self.problems.values()) and not self.other_damage


def verify(directory: Path, bases: Bases) -> Verdict:
    # A writer may outpace this, so what has been checked is not checked again.
    return files.with_listing(directory, functools.partial(_verify, directory, bases, set(), set()))


def _verify(
    directory: Path, bases: Bases, whole: set[int], decoded: set[Chunk], entries: list[Entry]
) -> Verdict:
    snapshots = require_snapshots(directory, entries)
    copies = [f"{path.name} does not have that hash" for path in bases.damaged_copies()]
    verdict = Verdict(dict.fromkeys(entry.step for entry in snapshots), copies)
    for entry in reversed(entries):
        try:
            if entry.serial in whole:
                continue
            if entry in snapshots:
                with open_snapshot(directory, entries, entry, bases) as snapshot:
                    arrays = [a for a in snapshot.manifest.arrays if not decoded >= {*a.chunks}]
                    snapshot.read((array, lambda start, data: None) for array in arrays)
                    decoded.update(chunk for array in arrays for chunk in array.chunks)
            else:
                manifest, _ = files.read_manifest(directory, entry)
                with ChunkReader(directory, entries, bases) as chunks:
                    chunks.open(entry.serial)
                    Snapshot(manifest, chunks).check(manifest.own_chunks())
            whole.add(entry.serial)
        except (DamagedError, BaseError) as error:
            files.require_unchanged(directory, entries)
            if entry in snapshots:
                verdict.problems[entry.step] = str(error)
            else:
                verdict.other_damage.append(str(error))
    return verdict
