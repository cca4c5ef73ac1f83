"""A manifest as bytes. Reading trusts nothing: every field is checked before it is used."""

import json
import re
import zlib
from collections.abc import Iterable
from typing import Any

from snugfit.errors import SnapshotError
from snugfit.snapshots import tree
from snugfit.snapshots.lineage import CYCLE
from snugfit.snapshots.records import (
    CASTABLE_BYTES,
    CHUNK_BYTES,
    MAX_DELTAS,
    Array,
    Base,
    BaseChunk,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    RankState,
    Totals,
    chain,
)
from snugfit.units import MIB, format_size

MAX_TEXT_BYTES = 64 * MIB
MAX_CHUNKS = 2**16
MAX_DIMENSIONS = 64

_LAST_SECOND = 2**37  # in the year 6325, so that any date can be shown


def require_few_chunks(arrays: Iterable[Array]) -> None:
    if (count := sum(len(array.starts) for array in arrays)) > MAX_CHUNKS:
        raise SnapshotError(
            f"The state's arrays make {count} chunks of up to 1 MiB, and a snapshot holds "
            f"{MAX_CHUNKS}."
        )


def dump(manifest: Manifest) -> bytes:
    numbers = {chunk: number for number, chunk in enumerate(manifest.chunks())}
    bases = sorted({chunk.base for chunk in numbers if isinstance(chunk, BaseChunk)})

    def row(chunk: Chunk) -> tuple[Any, ...]:
        if isinstance(chunk, BaseChunk):
            return *chunk[:2], bases.index(chunk.base), *chunk[3:]
        return *chunk[:-1], chunk.reference and numbers[chunk.reference]

    fields = vars(manifest) | {
        "arrays": [(*a[:-1], [numbers[chunk] for chunk in a.chunks]) for a in manifest.arrays],
        "chunks": list(map(row, numbers)),
        "bases": bases,
    }
    if not manifest.other_ranks:
        del fields["other_ranks"]
    text = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MAX_TEXT_BYTES:
        raise SnapshotError(f"The state's description is over {format_size(MAX_TEXT_BYTES)}.")
    return zlib.compress(text)


def parse(data: bytes) -> Manifest:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(data, MAX_TEXT_BYTES + 1)
        _require(inflater.eof and len(text) <= MAX_TEXT_BYTES, "its length")
        return _manifest(json.loads(text))
    except (zlib.error, *tree.MALFORMED) as error:
        raise DamagedError(f"its manifest is malformed: {str(error)[:200]}") from None


def _manifest(fields: Any) -> Manifest:
    serial = _number(fields["serial"])
    bases = [
        Base(_text(path, "[^\0]+"), _number(size_bytes), _text(sha256, "[0-9a-f]{64}"))
        for path, size_bytes, sha256 in fields["bases"]
    ]
    chunks: list[Chunk] = []
    for row in fields["chunks"]:
        chunks.append(_chunk(row, chunks, bases, serial))
    *counts, since_seconds = fields["earlier"]
    saves, raw_bytes, written_bytes = map(_number, counts)
    manifest = Manifest(
        serial=serial,
        step=_number(fields["step"]),
        run=_text(fields.get("run", "format-1"), r"[\w-]{1,64}"),
        saved_seconds=_number(fields["saved_seconds"], _LAST_SECOND),
        position=_number(fields["position"], CYCLE - 1),
        ancestors=tuple(_number(ancestor, serial - 1) for ancestor in fields["ancestors"]),
        earlier=Totals(saves, raw_bytes, written_bytes, _number(since_seconds, _LAST_SECOND)),
        state=fields["state"],
        random=fields["random"],
        arrays=tuple(_array(row, chunks) for row in fields["arrays"]),
        other_ranks=tuple(
            RankState(state, random, tuple(_number(n, len(fields["arrays"]) - 1) for n in numbers))
            for state, random, numbers in fields.get("other_ranks", ())
        ),
    )
    _require(len(manifest.ancestors) == manifest.position.bit_count(), "its ancestors")
    _require(sum(len(array.chunks) for array in manifest.arrays) <= MAX_CHUNKS, "its size")
    first = manifest.state, manifest.random, manifest.arrays
    for *trees, arrays in (first, *manifest.other_ranks):
        for _, special in tree.specials(list(map(tree.decode, trees))):
            if special.tag == "array":
                _number(special.value, len(arrays) - 1)
    return manifest


def _chunk(row: Any, earlier: list[Chunk], bases: list[Base], serial: int) -> Chunk:
    digest, size_bytes = _text(row[0], "[0-9a-f]{32}"), _number(row[1], CHUNK_BYTES)
    _require(size_bytes > 0, "an empty chunk")
    if len(row) == len(BaseChunk._fields):
        base, cast = bases[_number(row[2])], None
        if row[4] is not None:
            cast = source, target = tuple(row[4])
            whole = size_bytes % CASTABLE_BYTES[target] == 0
            _require(whole and source in CASTABLE_BYTES, "a cast")
        return BaseChunk(digest, size_bytes, base, _number(row[3], base.size_bytes), cast)

    holder, offset, stored_bytes, checksum, number = row[2:]
    reference = None if number is None else earlier[_number(number)]
    _require(not reference or reference.size_bytes == size_bytes, "a reference's size")
    _require(len(list(chain(reference))) <= MAX_DELTAS, "a chain's length")
    return CodedChunk(
        digest,
        size_bytes,
        _number(holder, serial),
        _number(offset, 2**48),
        _number(stored_bytes, size_bytes + 1),
        _text(checksum, "[0-9a-f]{16}"),
        reference,
    )


def _array(row: Any, chunks: list[Chunk]) -> Array:
    name, kind, dtype, item_bytes, shape, order, rounded, numbers = row
    _require(len(shape) <= MAX_DIMENSIONS, "a shape")
    array = Array(
        _text(name, "(?s).*"),
        _text(kind, "torch|numpy|bytes"),
        _text(dtype, r"[<>|]?[\w\[\]]{1,32}"),
        _number(item_bytes, CHUNK_BYTES),
        tuple(map(_number, shape)),
        tuple(map(_number, order)),
        rounded is True,
        tuple(chunks[_number(number)] for number in numbers),
    )
    _require(item_bytes > 0 and sorted(order) == list(range(len(shape))), "a layout")
    _require(not array.rounded or (dtype, item_bytes) == ("float32", 4), "a rounded type")
    for start, chunk in zip(array.starts, array.chunks, strict=True):
        _require(chunk.size_bytes == array.chunk_bytes(start), "a chunk's size")
    return array


def _number(value: Any, most: int = 2**63 - 1) -> int:
    _require(type(value) is int and 0 <= value <= most, "a number")
    return int(value)


def _text(value: Any, pattern: str) -> str:
    _require(re.fullmatch(pattern, value, re.ASCII), "a name")
    return str(value)


def _require(condition: object, subject: str) -> None:
    if not condition:
        raise ValueError(f"{subject} is out of range")
