"""Writes one snapshot: each chunk is found in the store already, or is coded and appended."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from snugfit.errors import warn
from snugfit.snapshots import access, codec, files
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.casts import cast
from snugfit.snapshots.catalog import Catalog
from snugfit.snapshots.chunks import ChunkReader, checksum_of, digest_of
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.files import Entry
from snugfit.snapshots.history import History
from snugfit.snapshots.parity import BUFFER_BYTES, NewParityFile
from snugfit.snapshots.pipeline import Pipeline, Slot, Workspace
from snugfit.snapshots.records import (
    Array,
    BaseChunk,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    RankState,
    Totals,
    chain,
)

Read = Callable[[int, Buffer], None]  # fills a buffer with an array's bytes, from a given one on


@dataclass(frozen=True)
class Draft:
    """A snapshot before its arrays have been read."""

    step: int
    pin: bool
    state: Any
    random: Any
    arrays: tuple[Array, ...]
    other_ranks: tuple[RankState, ...] = ()


class _Coded(NamedTuple):
    stored: Buffer
    checksum: str
    reference: Chunk | None


class Writer:
    """The store's lock must be held. Unless `commit` returns, `cleanup` leaves no snapshot."""

    def __init__(
        self, catalog: Catalog, bases: Bases, draft: Draft, run: str, cleanup: contextlib.ExitStack
    ) -> None:
        self._catalog, self._bases, self._draft, self._run = catalog, bases, draft, run
        self._digests: dict[int, list[str]] = {}  # of each array that has been added
        self._chunks: dict[str, Chunk | None] = {}  # by digest; None while it is being coded

        cleanup.enter_context(catalog.changing())
        access.current().make_room(BUFFER_BYTES)
        replaced = catalog.snapshots.get(draft.step)
        pinned = draft.pin or (replaced and replaced.role == "pinned")
        self._reader = cleanup.enter_context(ChunkReader(catalog.directory, catalog.entries, bases))
        self._history = History(catalog, self._reader, bases, draft.arrays)
        self._entry = Entry(self._history.serial, draft.step, "pinned" if pinned else "snapshot")
        self._file = cleanup.enter_context(NewParityFile(catalog.directory / self._entry.name))
        self._pipeline = cleanup.enter_context(Pipeline(draft.arrays))

    def add(self, number: int, read: Read) -> None:
        """Returns when the array has been read. Its last chunks may still be on their way."""
        array = self._draft.arrays[number]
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
            reference = self._history.reference(array, index)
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
        draft, history, now = self._draft, self._history, int(time.time())
        earlier = history.totals or Totals(0, 0, 0, now)
        manifest = Manifest(
            serial=self._entry.serial,
            step=draft.step,
            run=self._run,
            saved_seconds=now,
            position=history.position,
            ancestors=history.ancestors,
            earlier=earlier._replace(written_bytes=earlier.written_bytes + history.copied_bytes),
            state=draft.state,
            random=draft.random,
            other_ranks=draft.other_ranks,
            arrays=tuple(
                array._replace(chunks=tuple(coded[digest] for digest in self._digests[number]))
                for number, array in enumerate(draft.arrays)
            ),
        )
        self._file.write(files.ending(manifest))
        self._file.commit()
        self._catalog.add(self._entry, manifest)
        access.current().note_save(self._file.size_bytes + history.copied_bytes + self._mend())
        if history.damage:
            warn(
                f"An earlier snapshot in {self._catalog.directory} is damaged: "
                f"{history.damage[0]}. The new one, of step {draft.step}, does not depend on the "
                "damaged part."
            )
        return manifest

    def _mend(self) -> int:
        """Rewrites the files that needed their parity, before more of them fails."""
        written_bytes = 0
        for file in self._reader.repaired_files():
            try:
                written_bytes += file.copy_to(file.path)
                outcome = "It has been mended from its parity"
            except (OSError, DamagedError) as error:
                outcome = f"Its parity made up for that, but it cannot be rewritten: {error}"
            warn(f"{file.path} had a damaged block. {outcome}. The drive may be failing.")
        return written_bytes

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
            if known := self._history.known.get(digest):
                for link in chain(known):
                    self._reader.check(link, workspace.scratch)
                return known
            if reference:
                old = self._reader.decode(reference, workspace.reference, workspace.scratch)
        except (DamagedError, BaseError) as error:
            self._history.damage.append(error)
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
