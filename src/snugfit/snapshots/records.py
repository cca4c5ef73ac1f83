"""What a snapshot consists of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from snugfit.errors import SnapshotError
from snugfit.units import MIB

CHUNK_BYTES = MIB

# Four within a cycle of saves, and one from its first save to a base.
MAX_DELTAS = 5

CASTABLE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class DamagedError(SnapshotError):
    """Stored bytes are not what was written. An older snapshot may still be whole."""


class Base(NamedTuple):
    """A safetensors file, and where it was when the store took its copy."""

    path: str
    size_bytes: int
    sha256: str


class BaseChunk(NamedTuple):
    """Bytes of a base, perhaps in another float type."""

    digest: str
    size_bytes: int
    base: Base
    offset: int
    cast: tuple[str, str] | None  # from the base's type to the chunk's

    @property
    def stored_bytes(self) -> int:
        if not self.cast:
            return self.size_bytes
        source, target = self.cast
        return self.size_bytes // CASTABLE_BYTES[target] * CASTABLE_BYTES[source]


class CodedChunk(NamedTuple):
    """Bytes that the codec made, in the file of this save or an earlier one."""

    digest: str  # of the decoded bytes
    size_bytes: int
    serial: int
    offset: int
    stored_bytes: int
    checksum: str  # of the stored bytes
    reference: "Chunk | None"


Chunk = BaseChunk | CodedChunk


def chain(chunk: Chunk | None) -> Iterator[Chunk]:
    """A chunk, its reference, and so on."""
    while chunk:
        yield chunk
        chunk = chunk.reference if isinstance(chunk, CodedChunk) else None


class Array(NamedTuple):
    """A tensor, a NumPy array or a long string of bytes."""

    name: str
    kind: str  # "torch", "numpy" or "bytes"
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the dimensions as they are stored, outermost first
    rounded: bool = False  # float32 that is stored as bfloat16
    chunks: tuple[Chunk, ...] = ()

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def stored_dtype(self) -> str:
        return "bfloat16" if self.rounded else self.dtype

    @property
    def starts(self) -> range:
        """The byte at which each chunk starts."""
        return range(0, self.size_bytes, CHUNK_BYTES // self.item_bytes * self.item_bytes)

    def span_bytes(self, start: int) -> int:
        return min(self.starts.step, self.size_bytes - start)

    def chunk_bytes(self, start: int) -> int:
        return self.span_bytes(start) // (2 if self.rounded else 1)


class Totals(NamedTuple):
    """Of every save that the store has had."""

    saves: int
    raw_bytes: int
    written_bytes: int
    since_seconds: int


class RankState(NamedTuple):
    """What a rank other than the first has saved. Its trees number arrays in its own way."""

    state: Any
    random: Any
    numbers: tuple[int, ...]  # in the manifest, of each of its arrays


@dataclass(frozen=True, kw_only=True)
class Manifest:
    serial: int  # counts the store's saves
    step: int
    run: str  # tells the runs in one folder apart
    saved_seconds: int  # since 1970
    position: int  # in the cycle of saves
    ancestors: tuple[int, ...]  # by serial, from the first save of the cycle to the parent
    earlier: Totals
    state: Any  # two trees, as `tree.encode` makes them
    random: Any
    arrays: tuple[Array, ...]
    other_ranks: tuple[RankState, ...] = ()

    def of_rank(self, rank: int) -> "Manifest":
        """As if that rank, which is not the first, had saved it alone."""
        state, random, numbers = self.other_ranks[rank - 1]
        arrays = tuple(self.arrays[number] for number in numbers)
        return replace(self, state=state, random=random, arrays=arrays, other_ranks=())

    @property
    def raw_bytes(self) -> int:
        return sum(array.size_bytes for array in self.arrays)

    def totals(self, file_bytes: int) -> Totals:
        saves, raw_bytes, written_bytes, since = self.earlier
        return Totals(saves + 1, raw_bytes + self.raw_bytes, written_bytes + file_bytes, since)

    def chunks(self) -> list[Chunk]:
        """Every chunk that it needs, once, and after its reference."""
        chains = (list(chain(chunk)) for array in self.arrays for chunk in array.chunks)
        return list(dict.fromkeys(link for links in chains for link in reversed(links)))

    def own_chunks(self) -> list[CodedChunk]:
        return [c for c in self.chunks() if isinstance(c, CodedChunk) and c.serial == self.serial]

    def needs(self) -> tuple[set[int], set[Base]]:
        """The saves and the bases that hold its chunks."""
        chunks = self.chunks()
        return (
            {chunk.serial for chunk in chunks if isinstance(chunk, CodedChunk)},
            {chunk.base for chunk in chunks if isinstance(chunk, BaseChunk)},
        )
