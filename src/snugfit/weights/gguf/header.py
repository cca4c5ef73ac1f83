"""What a GGUF file says of itself: its metadata, and where its tensors lie.

The `gguf` package's reader makes several arrays for each token, which takes more memory and time
than a small board has for a vocabulary.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from gguf import GGUFValueType as Kind

from snugfit.errors import DataError
from snugfit.weights import kernels
from snugfit.weights.files import Extent, File
from snugfit.weights.matrix import Matrix

_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by `Kind`
_MAX_HEADER_BYTES = 2**28
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # the strings of an array stay bytes, since a token need be no text
    kinds: dict[str, tuple[Kind, Kind | None]]  # of each value, and of an array's items
    tensors: dict[str, Matrix]

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise DataError(f"{self.path} lacks {key}, so it is no whole model.")
        return self.metadata[key]


def read_header(path: Path) -> Header:
    """With the tensors of every part, if the model has been split."""
    if not (part := _PART.search(path.name)):
        return _read_one(path)
    stem, count = path.name[: part.start()], int(part[1])
    paths = [path.with_name(f"{stem}-{n + 1:05}-of-{count:05}.gguf") for n in range(count or 1)]
    if missing := [other for other in paths if not other.exists()]:
        raise DataError(f"{path} is one of {count} parts, and {missing[0].name} is not beside it.")
    first, *others = map(_read_one, paths)
    for other in others:
        first.tensors.update(other.tensors)
    return first


def _read_one(path: Path) -> Header:
    with path.open("rb") as stream:
        return _Parser(path, stream).parse()


class _Parser:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream, self._file = path, stream, File(path)
        self._left_bytes = min(self._file.size_bytes, _MAX_HEADER_BYTES)

    def parse(self) -> Header:
        if (start := self._take(4)) != b"GGUF":
            hint = "only a Git LFS pointer. Run `git lfs pull`" if start == b"vers" else None
            raise DataError(f"{self._path} is {hint or 'no GGUF file: it does not begin as one'}.")
        if (version := self._number("I")) not in (2, 3):
            order = f"version {version}" if version & 0xFFFF else "the big-endian form"
            raise DataError(f"{self._path} is in {order} of GGUF, and snugfit reads 2 and 3.")
        tensor_count, key_count = self._count(), self._count()
        header = Header(self._path, {}, {}, {})
        for _ in range(key_count):
            key, kind = self._text(), self._kind()
            item_kind = self._kind() if kind is Kind.ARRAY else None
            header.kinds[key], header.metadata[key] = (
                (kind, item_kind),
                self._value(kind, item_kind),
            )
        described = [self._describe_tensor() for _ in range(tensor_count)]
        alignment = header.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged()
        first = self._stream.tell() + -self._stream.tell() % alignment
        for name, shape, encoding, offset in described:
            extent = Extent(self._file, first + offset, encoding.size_bytes(math.prod(shape)))
            if (end := extent.offset + extent.size_bytes) > self._file.size_bytes:
                raise self._damaged(f", where {name} ends at {end:,}")
            header.tensors[name] = Matrix(extent, encoding, shape)
        return header

    def _describe_tensor(self) -> tuple[str, tuple[int, ...], kernels.Encoding, int]:
        name, shape = self._text(), self._numbers("Q", self._number("I"))[::-1]
        number, offset = self._number("I"), self._number("Q")
        known = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
        encoding = kernels.available()[0].encodings.get(number)
        if not encoding or encoding.name == "NF4":
            raise DataError(
                f"{self._path} stores {name} in the type {known.get(number, number)}, which "
                "snugfit cannot decode. Use another file of this model, such as Q4_K_M or Q8_0."
            )
        if not shape or 0 in shape or shape[-1] % encoding.block_values:
            raise self._damaged(f", since {name} cannot have the shape {list(shape)}")
        return name, shape, encoding, offset

    def _value(self, kind: Kind, item_kind: Kind | None) -> Any:
        if item_kind is None:
            return self._text() if kind is Kind.STRING else self._number(_FORMATS[kind])
        if item_kind is Kind.STRING:
            return [self._take(self._number("Q")) for _ in range(self._count())]
        if item_kind is Kind.ARRAY:
            raise DataError(
                f"{self._path} has nested arrays, which llama.cpp does not read either."
            )
        return list(self._numbers(_FORMATS[item_kind], self._count()))

    def _kind(self) -> Kind:
        if (number := self._number("I")) > max(Kind):
            raise self._damaged()
        return Kind(number)

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > self._left_bytes:
            raise self._damaged()
        return count

    def _text(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def _take(self, size_bytes: int) -> bytes:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise self._damaged()
        return self._stream.read(size_bytes)

    def _damaged(self, detail: str = "") -> DataError:
        return DataError(
            f"{self._path} is cut short or damaged, at {self._file.size_bytes:,} bytes{detail}. "
            "Fetch or copy it again."
        )
