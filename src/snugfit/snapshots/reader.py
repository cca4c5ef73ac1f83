"""Opens snapshots for reading, while a writer may be adding and removing others."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from snugfit.errors import SnapshotError, warn
from snugfit.snapshots import files, runs, tree
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.casts import cast
from snugfit.snapshots.chunks import ChunkReader
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.files import Entry
from snugfit.snapshots.pipeline import Pipeline, Slot, Workspace
from snugfit.snapshots.records import Array, Chunk, DamagedError, Manifest

_Result = TypeVar("_Result")

Sink = Callable[[int, Buffer], None]  # takes bytes of an array, and where in it they start


class Readable(Protocol):
    """A `Snapshot`, or one that is on another rank's drive."""

    manifest: Manifest
    state: Any

    def check(self, chunks: Iterable[Chunk]) -> None: ...

    def read(self, arrays: Iterable[tuple[Array, Sink]]) -> None: ...


class Snapshot:
    """One snapshot, with every file that it needs held open."""

    def __init__(self, manifest: Manifest, chunks: ChunkReader) -> None:
        self.manifest, self._chunks = manifest, chunks
        self.repaired_files = chunks.repaired_files
        self.state = tree.decode(manifest.state)

    def check(self, chunks: Iterable[Chunk]) -> None:
        """Reads these chunks' stored bytes, without decoding them. Raises if any is damaged."""

        def check(chunk: Chunk, slot: Slot, workspace: Workspace) -> None:
            self._chunks.check(chunk, workspace.scratch)

        with Pipeline(self.manifest.arrays) as pipeline:
            for chunk in dict.fromkeys(chunks):
                pipeline.submit(functools.partial(check, chunk), lambda _: None)
            pipeline.drain()

    def decode(self, array: Array, chunk: Chunk, buffer: Buffer, scratch: Buffer) -> Buffer:
        return cast(self._chunks.decode(chunk, buffer, scratch), array.stored_dtype, array.dtype)

    def read(self, arrays: Iterable[tuple[Array, Sink]]) -> None:
        """Decodes each array into its sink. Sinks are called in order, on this thread."""

        def decode(array: Array, chunk: Chunk, slot: Slot, workspace: Workspace) -> Buffer:
            return self.decode(array, chunk, slot.chunk, workspace.scratch)

        with Pipeline(self.manifest.arrays) as pipeline:
            for array, sink in arrays:
                for start, chunk in zip(array.starts, array.chunks, strict=True):
                    work = functools.partial(decode, array, chunk)
                    pipeline.submit(work, functools.partial(sink, start))
            pipeline.drain()


@contextlib.contextmanager
def open_snapshot(
    directory: Path, entries: list[Entry], entry: Entry, bases: Bases
) -> Iterator[Snapshot]:
    with ChunkReader(directory, files.by_serial(entries), bases) as chunks:
        manifest = chunks.manifest(entry)
        serials, needed_bases = manifest.needs()
        for serial in serials:
            chunks.open(serial)
        for base in sorted(needed_bases):
            chunks.open(base)
        yield Snapshot(manifest, chunks)


def use_snapshot(
    directory: Path, step: int | None, bases: Bases, use: Callable[[Snapshot], _Result]
) -> _Result | None:
    """Calls `use` with a step's snapshot, or else with the newest for which it meets no damage.

    Returns None if no step is given and nothing was ever saved here.
    """

    def attempt(entries: list[Entry]) -> _Result | None:
        snapshots = files.snapshots_among(entries)
        if step is not None and step not in (steps := sorted(e.step for e in snapshots)):
            held = f"It has the steps {', '.join(map(str, steps))}" if steps else "It has none"
            if others := runs.set_aside_in(directory):
                held += f". Other runs' snapshots are in {', '.join(path.name for path in others)}"
            raise SnapshotError(f"{directory} has no snapshot of step {step}. {held}.")
        if not entries:
            return None

        problems = []
        for entry in reversed(snapshots):
            if step not in (None, entry.step):
                continue
            try:
                with open_snapshot(directory, entries, entry, bases) as snapshot:
                    result = use(snapshot)
                    repaired = ", ".join(file.path.name for file in snapshot.repaired_files())
            except DamagedError as error:
                files.require_unchanged(directory, entries)
                problems.append(f"The snapshot of step {entry.step} is damaged: {error}.")
                continue
            if repaired:
                warn(
                    f"Damage in {repaired} was repaired from parity, and nothing is lost. The "
                    f"drive may be failing. To mend the files: snugfit snapshots verify --mend "
                    f"{shlex.quote(str(directory))}"
                )
            if problems:
                warn(f"{' '.join(problems)} Using step {entry.step} of {directory} instead.")
            return result
        problems = problems or ["Only files that snapshots referred to are left."]
        raise SnapshotError(f"Nothing can be loaded from {directory}. {' '.join(problems)}")

    return files.with_listing(directory, attempt)
