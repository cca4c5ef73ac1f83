"""What a store holds, and what it has written. This reads manifests alone."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import SnapshotError
from snugfit.snapshots import files, runs
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import DamagedError, Totals


@dataclass(frozen=True)
class Listed:
    step: int
    pinned: bool
    saved_seconds: int | None = None
    raw_bytes: int | None = None
    written_bytes: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Survey:
    snapshots: list[Listed]  # in the order in which they were saved
    totals: Totals | None  # up to the last one that can be read
    bases: list[str]
    disk_bytes: int
    other_runs: list[str]  # the stores inside this one, of snapshots that were set aside


def require_snapshots(directory: Path, entries: list[Entry]) -> list[Entry]:
    if snapshots := files.snapshots_among(entries):
        return snapshots
    problem = "holds no snapshots" if directory.exists() else "does not exist"
    places = "*snapshots", "*snapshots/*", "*"
    inner = next((file for place in places for file in directory.glob(f"{place}/*-step-*")), None)
    hint = f" Did you mean {inner.parent}?" if inner else ""
    raise SnapshotError(f"{directory} {problem}.{hint}")


def survey(directory: Path) -> Survey:
    def attempt(entries: list[Entry]) -> Survey:
        listed, totals, bases = [], None, set[str]()
        for entry in require_snapshots(directory, entries):
            known = entry.step, entry.role == "pinned"
            try:
                manifest, file_bytes = files.read_manifest(directory, entry)
            except DamagedError as error:
                files.require_unchanged(directory, entries)
                listed.append(Listed(*known, problem=str(error)))
                continue
            listed.append(Listed(*known, manifest.saved_seconds, manifest.raw_bytes, file_bytes))
            totals = manifest.totals(file_bytes)
            bases |= {base.path for base in manifest.needs()[1]}
        others = list(map(str, runs.set_aside_in(directory)))
        return Survey(listed, totals, sorted(bases), files.disk_bytes(directory), others)

    return files.with_listing(directory, attempt)
