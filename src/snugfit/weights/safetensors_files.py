"""Where the tensors of safetensors files lie, which that library does not tell, and new files."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit.errors import DataError
from snugfit.weights.files import Extent, File
from snugfit.weights.kernels import encoding_named
from snugfit.weights.matrix import Matrix, Scales
from snugfit.weights.tensor import pieces_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = _FLOATS | {"F64": torch.float64, "BOOL": torch.bool, "U8": torch.uint8}
_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}

# The key of a 4-bit weight, with this behind it, has the rest of what decoding needs.
_QUANT_STATE = ".quant_state.bitsandbytes__"


class _Entry(NamedTuple):
    extent: Extent
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        return self.extent.read().view(_DTYPES[self.dtype]).view(self.shape).clone()


def read_tensors(paths: Iterable[Path]) -> dict[str, Matrix | torch.Tensor]:
    """Of files that the library has found sound. Only what is no matrix is read now."""
    entries = {name: entry for path in paths for name, entry in _entries(path)}
    tensors: dict[str, Matrix | torch.Tensor] = {}
    for key in [key for key in entries if _QUANT_STATE in key]:
        name, state = key.partition(_QUANT_STATE)[0], entries.pop(key)
        try:
            tensors[name] = _four_bit(name, state, entries)
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{state.extent.file.path} has {name} in four bits, but not as bitsandbytes saves "
                f"it: {error}. Fetch or copy the model again."
            ) from error
    for name, entry in entries.items():
        if entry.dtype in _FLOATS and len(entry.shape) > 1 and entry.extent.size_bytes:
            tensors[name] = Matrix(entry.extent, encoding_named(entry.dtype), entry.shape)
        elif entry.dtype in _DTYPES:
            tensors[name] = entry.read()
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
    """A few rows at a time, where the library needs every tensor whole. Floats get `dtype`."""
    names, header, end = {kind: name for name, kind in _DTYPES.items()}, {}, 0
    kinds = {k: dtype if t.is_floating_point() else t.dtype for k, t in tensors.items()}
    order = sorted(tensors, key=lambda name: -kinds[name].itemsize)  # which keeps each aligned
    for name in order:
        start, end = end, end + tensors[name].numel() * kinds[name].itemsize
        layout = {"dtype": names[kinds[name]], "shape": list(tensors[name].shape)}
        header[name] = layout | {"data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for piece in pieces_of(tensors[name]):
                file.write(piece.to(kinds[name]).reshape(-1).view(torch.uint8).numpy().data)


def _entries(path: Path) -> Iterable[tuple[str, _Entry]]:
    file = File(path)
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        first = stream.tell()
    header.pop("__metadata__", None)
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        extent = Extent(file, first + start, stop - start)
        yield name, _Entry(extent, fields["dtype"], tuple(fields["shape"]))


def _four_bit(name: str, state: _Entry, entries: dict[str, _Entry]) -> Matrix:
    """Takes the weight's own entries out of the others."""
    settings = json.loads(bytes(state.read().tolist()))
    shape, block = tuple(settings["shape"]), int(settings["blocksize"])
    outer_block = int(settings.get("nested_blocksize", 0))
    if shape[-1] % 2 or block.bit_count() != 1 or outer_block.bit_count() > 1:
        raise ValueError(f"its shape is {list(shape)}, in blocks of {block}")

    def take(ending: str, size_bytes: int) -> Extent:
        if (extent := entries.pop(name + ending).extent).size_bytes != size_bytes:
            raise ValueError(f"{name}{ending} has {extent.size_bytes} bytes, not {size_bytes}")
        return extent

    blocks = -(-math.prod(shape) // block)
    tables, outer = [take(".quant_map", 4 * 16).read().view(torch.float32)], None
    if outer_block:
        outer = take(".nested_absmax", 4 * -(-blocks // outer_block))
        tables.append(take(".nested_quant_map", 4 * 256).read().view(torch.float32))
        tables.append(tables[0].new_tensor([settings["nested_offset"]]))
    own = take(".absmax", blocks if outer_block else 4 * blocks)
    scales = Scales(torch.cat(tables), block, own, outer_block, outer)
    return Matrix(take("", math.prod(shape) // 2), encoding_named("NF4"), shape, scales=scales)
