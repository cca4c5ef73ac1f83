"""What the saves so far offer the next one: chunks to use again, and chunks to code against."""

from collections import Counter
from pathlib import Path

from snugfit.errors import warn
from snugfit.snapshots import files, lineage
from snugfit.snapshots.bases import BaseError
from snugfit.snapshots.chunks import ChunkReader
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import (
    MOST_DELTAS,
    Array,
    Base,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    chain,
)

# A file that is two cycles old is let go once less of it than this is in use.
_LEAST_USED_SHARE = 0.25

# A smaller chunk cannot gain what its reference takes in the manifest.
_LEAST_DELTA_BYTES = 256


class History:
    """Opens in `reader` all that is worth building on. What is damaged is noted, and left out."""

    def __init__(
        self, directory: Path, entries: list[Entry], reader: ChunkReader, *, needs_bases: bool
    ) -> None:
        self.damage: list[DamagedError] = []
        self.serial = entries[-1].serial + 1 if entries else 1  # of the next save
        self._directory, self._reader, self._needs_bases = directory, reader, needs_bases
        self._file_bytes = {e.serial: (directory / e.name).stat().st_size for e in entries}

        previous = self._first_whole(entries[::-1])
        self.totals = previous.totals(self._file_bytes[previous.serial]) if previous else None
        self.position, self.ancestors = lineage.after(previous)
        manifests = [previous] if previous else []
        if not self.ancestors:
            parent = None
        elif previous and previous.serial == self.ancestors[-1]:
            parent = previous
        elif parent := self._first_whole([e for e in entries if e.serial == self.ancestors[-1]]):
            manifests.insert(0, parent)

        self.known: dict[str, Chunk] = {}  # by digest
        for manifest in manifests:
            self._open_files(chunks := manifest.chunks())
            self.known |= {chunk.digest: chunk for chunk in chunks if reader.can_read(chunk)}
        arrays = parent.arrays if parent else ()
        self._parents = {(array.name, array.stored_dtype): array.chunks for array in arrays}

    def reference(self, array: Array, index: int) -> Chunk | None:
        """The parent's chunk in this place."""
        chunks = self._parents.get((array.name, array.stored_dtype), ())
        size_bytes = array.chunk_bytes(array.starts[index])
        if index >= len(chunks) or not chunks[index].size_bytes == size_bytes >= _LEAST_DELTA_BYTES:
            return None
        # An unchanged chunk is handed down with its chain, which may leave no room for a link.
        reference = list(chain(chunks[index]))[-MOST_DELTAS:][0]
        return reference if self._reader.can_read(reference) else None

    def _first_whole(self, entries: list[Entry]) -> Manifest | None:
        for entry in entries:
            try:
                return files.read_manifest(self._directory, entry)[0]
            except DamagedError as error:
                self.damage.append(error)
        return None

    def _open_files(self, chunks: list[Chunk]) -> None:
        used_bytes: Counter[int | Base] = Counter()
        for chunk in chunks:
            holder = chunk.serial if isinstance(chunk, CodedChunk) else chunk.base
            used_bytes[holder] += chunk.stored_bytes
        for holder, size_bytes in used_bytes.items():
            try:
                if isinstance(holder, Base) or self._is_worth_keeping(holder, size_bytes):
                    self._reader.open(holder)
            except DamagedError as error:
                self.damage.append(error)
            except BaseError as error:
                if self._needs_bases:
                    raise
                warn(f"{error} The new snapshot does without it.")

    def _is_worth_keeping(self, serial: int, used_bytes: int) -> bool:
        if serial not in self._file_bytes:  # a parent outlives the files that it needed
            return False
        recent = serial > self.serial - 2 * lineage.CYCLE
        return recent or used_bytes >= _LEAST_USED_SHARE * self._file_bytes[serial]
