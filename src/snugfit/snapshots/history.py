"""What the saves so far offer the next one: chunks to use again, and chunks to code against."""

from collections import Counter
from collections.abc import Iterable

from snugfit.errors import SnapshotError, warn
from snugfit.snapshots import lineage
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.catalog import Catalog
from snugfit.snapshots.chunks import ChunkReader
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import (
    MAX_DELTAS,
    Array,
    Base,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    chain,
)
from snugfit.snapshots.stored import reading

# A file that is two cycles old is let go once less of it than this is in use.
_MIN_USED_SHARE = 0.25

# A smaller chunk cannot gain what its reference takes in the manifest.
_MIN_DELTA_BYTES = 256


class History:
    """Opens in `reader` all that is worth building on. What is damaged is noted, and left out.

    Only the store's own files with parity are worth it, so bases are copied in first.
    """

    def __init__(
        self, catalog: Catalog, reader: ChunkReader, bases: Bases, arrays: Iterable[Array]
    ) -> None:
        self.damage: list[SnapshotError] = []
        self.copied_bytes = 0
        self.serial = next(reversed(catalog.entries), 0) + 1  # of the next save
        self._catalog, self._reader, self._bases = catalog, reader, bases
        self._tried_bases: set[Base] = set()

        previous = self._first_whole(reversed(catalog.entries.values()))
        file = reader.open(previous.serial) if previous else None
        self.totals = previous.totals(file.status.st_size) if previous and file else None
        self._open_bases(previous.needs()[1] if previous else set(), bases.useful_for(arrays))
        if file and not file.has_parity:
            previous = None

        self.position, self.ancestors = lineage.after(previous)
        manifests = [previous] if previous else []
        if not self.ancestors or self.ancestors[-1] not in catalog.entries:
            parent = None
        elif previous and previous.serial == self.ancestors[-1]:
            parent = previous
        elif parent := self._first_whole([catalog.entries[self.ancestors[-1]]]):
            manifests.insert(0, parent)

        self.known: dict[str, Chunk] = {}  # by digest
        for manifest in manifests:
            self._open_files(chunks := manifest.chunks())
            self.known |= {chunk.digest: chunk for chunk in chunks if reader.can_build_on(chunk)}
        parents = parent.arrays if parent else ()
        self._parents = {(array.name, array.stored_dtype): array.chunks for array in parents}

    def reference(self, array: Array, index: int) -> Chunk | None:
        """The parent's chunk in this place."""
        chunks = self._parents.get((array.name, array.stored_dtype), ())
        size_bytes = array.chunk_bytes(array.starts[index])
        if index >= len(chunks) or not chunks[index].size_bytes == size_bytes >= _MIN_DELTA_BYTES:
            return None
        # An unchanged chunk is handed down with its chain, which may leave no room for a link.
        reference = list(chain(chunks[index]))[-MAX_DELTAS:][0]
        return reference if self._reader.can_build_on(reference) else None

    def _first_whole(self, entries: Iterable[Entry]) -> Manifest | None:
        for entry in entries:
            try:
                return self._reader.manifest(entry)
            except DamagedError as error:
                self.damage.append(error)
        return None

    def _open_bases(self, in_use: set[Base], named: list[Base]) -> None:
        for base in sorted(in_use):
            self._open_base(base)
        for base in named:
            # Tuned weights have been saved over this one. They are not worth a second copy.
            if any(used.path == base.path and used.sha256 != base.sha256 for used in in_use):
                self._bases.give_up(base)
            else:
                self._open_base(base)

    def _open_base(self, base: Base) -> None:
        if base in self._tried_bases:
            return
        self._tried_bases.add(base)
        try:
            self.copied_bytes += self._bases.take_in(base)
            self._catalog.copies.add(base.sha256)
            self._reader.open(base)
        except BaseError as error:
            self._bases.give_up(base)
            warn(f"{error} The new snapshot does without it.")

    def _open_files(self, chunks: list[Chunk]) -> None:
        used_bytes: Counter[int] = Counter()
        for chunk in chunks:
            if isinstance(chunk, CodedChunk):
                used_bytes[chunk.serial] += chunk.stored_bytes
            else:
                self._open_base(chunk.base)
        for serial, size_bytes in used_bytes.items():
            try:
                if self._is_worth_keeping(serial, size_bytes):
                    self._reader.open(serial)
            except DamagedError as error:
                self.damage.append(error)

    def _is_worth_keeping(self, serial: int, used_bytes: int) -> bool:
        if not (name := self._catalog.name_of(serial)):  # a parent outlives the files it needed
            return False
        if serial > self.serial - 2 * lineage.CYCLE:
            return True
        with reading(name):
            return used_bytes >= _MIN_USED_SHARE * (self._catalog.directory / name).stat().st_size
