"""Writes one snapshot: each chunk is found in the store already, or is coded and appended."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.errors import warn
from snugfit.snapshots import codec, files, lineage
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.casts import cast
from snugfit.snapshots.chunks import ChunkReader, checksum_of, digest_of
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.files import Entry
from snugfit.snapshots.pipeline import Pipeline, Slot, Workspace
from snugfit.snapshots.records import (
    MOST_DELTAS,
    Array,
    Base,
    BaseChunk,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    Totals,
    chain,
)
from snugfit.system.durable import NewFile

Read = Callable[[int, Buffer], None]  # fills a buffer with an array's bytes, from a given one on

# A file that is two cycles old is let go once less of it than this is in use.
_LEAST_USED_SHARE = 0.25

# A smaller chunk cannot gain what its reference takes in the manifest.
_LEAST_DELTA_BYTES = 256


@dataclass(frozen=True)
class Draft:
    """A snapshot before its arrays have been read."""

    step: int
    pin: bool
    state: Any
    random: Any
    arrays: tuple[Array, ...]


class _Coded(NamedTuple):
    stored: Buffer
    checksum: str
    reference: Chunk | None


class Writer:
    """The store's lock must be held. Unless `commit` returns, `cleanup` leaves nothing behind."""

    def __init__(
        self, directory: Path, bases: Bases, draft: Draft, cleanup: contextlib.ExitStack
    ) -> None:
        self._directory, self._bases, self._draft = directory, bases, draft
        self._damage: list[DamagedError] = []
        self._digests: dict[int, list[str]] = {}  # of each array that has been added
        self._chunks: dict[str, Chunk | None] = {}  # by digest; None while it is being coded

        entries = files.list_entries(directory)
        pinned = draft.pin or any(entry[1:] == (draft.step, "pinned") for entry in entries)
        serial = entries[-1].serial + 1 if entries else 1
        self._entry = Entry(serial, draft.step, "pinned" if pinned else "snapshot")
        self._reader = cleanup.enter_context(ChunkReader(directory, entries, bases))
        self._study_history(entries)
        self._file = cleanup.enter_context(NewFile(directory / self._entry.name))
        self._pipeline = cleanup.enter_context(Pipeline(draft.arrays))

    def add(self, number: int, read: Read) -> None:
        """Returns when the array has been read. Its last chunks may still be on their way."""
        array = self._draft.arrays[number]
        parent = self._parents.get((array.name, array.stored_dtype), ())
        match = functools.cache(lambda: self._bases.match(array, read))
        digests = self._digests[number] = []
        for index, start in enumerate(array.starts):
            data = self._pipeline.next_slot().chunk[: array.span_bytes(start)]
            read(start, data)
            if array.rounded:
                rounded = cast(data, array.dtype, array.stored_dtype)
                data = data[: len(rounded)]
                data[:] = rounded
            digests.append(digest := digest_of(data))
            if digest in self._chunks:
                continue
            self._chunks[digest] = None
            reference = self._usable(parent[index], len(data)) if index < len(parent) else None
            if not reference and (tensor := match()):
                reference = tensor.chunk(array, start)
            word = codec.word_of(array.stored_dtype, array.item_bytes)
            self._pipeline.submit(
                functools.partial(self._code, data, digest, reference, word),
                functools.partial(self._append, digest, len(data)),
            )

    def commit(self) -> Manifest:
        """Returns when the snapshot is durable."""
        self._pipeline.drain()
        coded = {digest: chunk for digest, chunk in self._chunks.items() if chunk}
        draft, now = self._draft, int(time.time())
        manifest = Manifest(
            serial=self._entry.serial,
            step=draft.step,
            saved_seconds=now,
            position=self._position,
            ancestors=self._ancestors,
            earlier=self._earlier or Totals(0, 0, 0, now),
            state=draft.state,
            random=draft.random,
            arrays=tuple(
                array._replace(chunks=tuple(coded[digest] for digest in self._digests[number]))
                for number, array in enumerate(draft.arrays)
            ),
        )
        self._file.write(files.ending(manifest))
        self._file.commit()
        if self._damage:
            warn(
                f"An earlier snapshot in {self._directory} is damaged: {self._damage[0]}. "
                f"The new one, of step {draft.step}, does not depend on the damaged part."
            )
        return manifest

    def _study_history(self, entries: list[Entry]) -> None:
        """Finds the chunks that may be used again, and those to code against."""
        newest = next(filter(None, map(self._manifest, reversed(entries))), None)
        previous = newest[0] if newest else None
        self._earlier = newest[0].totals(newest[1]) if newest else None
        self._position, self._ancestors = lineage.after(previous)
        parent = previous if previous and (previous.serial,) == self._ancestors[-1:] else None
        for entry in entries:
            if not parent and (entry.serial,) == self._ancestors[-1:]:
                parent = (self._manifest(entry) or (None,))[0]

        for base in self._bases.pinned:
            self._reader.open(base)
        sizes = {e.serial: (self._directory / e.name).stat().st_size for e in entries}
        for manifest in {id(m): m for m in (previous, parent) if m}.values():
            self._open_files(manifest, sizes)
        self._parents = (
            {(a.name, a.stored_dtype): a.chunks for a in parent.arrays} if parent else {}
        )
        self._known = {
            chunk.digest: chunk
            for manifest in (parent, previous)
            for chunk in (manifest.chunks() if manifest else ())
            if self._reader.can_read(chunk)
        }

    def _open_files(self, manifest: Manifest, sizes: dict[int, int]) -> None:
        used_bytes: Counter[int] = Counter()
        for chunk in manifest.chunks():
            if isinstance(chunk, CodedChunk):
                used_bytes[chunk.serial] += chunk.stored_bytes
        worthwhile: list[int | Base] = [
            serial
            for serial, size_bytes in used_bytes.items()
            if serial > self._entry.serial - 2 * lineage.CYCLE
            or size_bytes >= _LEAST_USED_SHARE * sizes.get(serial, 0)
        ]
        for holder in [*worthwhile, *manifest.needs()[1]]:
            try:
                self._reader.open(holder)
            except DamagedError as error:
                self._damage.append(error)
            except BaseError as error:
                if self._bases.pinned:
                    raise
                warn(f"{error} The new snapshot does without it.")

    def _manifest(self, entry: Entry) -> tuple[Manifest, int] | None:
        try:
            return files.read_manifest(self._directory, entry)
        except DamagedError as error:
            self._damage.append(error)
            return None

    def _usable(self, chunk: Chunk, size_bytes: int) -> Chunk | None:
        """An unchanged chunk is handed down with its chain, which may leave no room for a link."""
        if chunk.size_bytes != size_bytes or size_bytes < _LEAST_DELTA_BYTES:
            return None
        reference = list(chain(chunk))[-MOST_DELTAS:][0]
        return reference if self._reader.can_read(reference) else None

    def _code(
        self,
        data: Buffer,
        digest: str,
        reference: Chunk | None,
        word: tuple[int, int],
        slot: Slot,
        workspace: Workspace,
    ) -> Chunk | _Coded:
        """Runs on the pipeline's threads. Nothing old is relied on without being read."""
        old = None
        try:
            if known := self._known.get(digest):
                for link in chain(known):
                    self._reader.check(link, workspace.scratch)
                return known
            if reference:
                old = self._reader.decode(reference, workspace.reference, workspace.scratch)
        except DamagedError as error:
            self._damage.append(error)
        if old is not None and isinstance(reference, BaseChunk):
            reference = reference._replace(digest=digest_of(old))
            if reference.digest == digest:
                return reference
        stored, uses_reference = codec.encode(data, old, word, workspace.scratch, slot.stored)
        return _Coded(stored, checksum_of(stored), reference if uses_reference else None)

    def _append(self, digest: str, size_bytes: int, result: Chunk | _Coded) -> None:
        if isinstance(result, _Coded):
            place = self._entry.serial, self._file.size_bytes, self._file.write(result.stored)
            result = CodedChunk(digest, size_bytes, *place, result.checksum, result.reference)
        self._chunks[digest] = result
