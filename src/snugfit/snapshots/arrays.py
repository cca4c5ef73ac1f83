"""Moves the bytes of tensors and NumPy arrays in and out, a chunk at a time, in any layout."""

import ctypes
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snugfit.snapshots.access import Access
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.records import CHUNK_BYTES, Array

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def describe_array(value: Any, name: str) -> Array:
    if isinstance(value, bytes):
        return Array(name, "bytes", "uint8", 1, (len(value),), (0,))
    shape, order = tuple(value.shape), tuple(range(value.ndim))
    if isinstance(value, np.ndarray):
        plain = (
            value.dtype.isnative and value.dtype.kind in "biufc" and value.dtype.char not in "gG"
        )
        dtype = value.dtype.name if plain else value.dtype.str
        return Array(name, "numpy", dtype, value.itemsize, shape, order)
    # Kernels round differently in other layouts, so an optimizer's state must keep its own.
    by_stride = tuple(sorted(order, key=value.stride, reverse=True))
    if not value.is_contiguous() and value.permute(by_stride).is_contiguous():
        order = by_stride
    return Array(name, "torch", dtype_name(value.dtype), value.element_size(), shape, order)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no type {name}")
    return dtype


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether its bytes are all there is to it."""
    return dtype.kind in "biufcmMSU" and 0 < dtype.itemsize <= CHUNK_BYTES


def numpy_dtype(name: str) -> np.dtype[Any]:
    if not is_plain_dtype(dtype := np.dtype(name)):
        raise ValueError(f"{name} is not a plain type")
    return dtype


def new_array(array: Array) -> Any:
    """Empty, in the layout that was saved. Bytes are gathered in a NumPy array."""
    dtype = torch_dtype(array.dtype) if array.kind == "torch" else numpy_dtype(array.dtype)
    if dtype.itemsize != array.item_bytes or re.match("qu?int", array.dtype):
        raise ValueError(f"{array.name} cannot be of the type {array.dtype}")
    if isinstance(dtype, np.dtype):
        return np.empty(array.shape, dtype)
    stored = torch.empty([array.shape[axis] for axis in array.order], dtype=dtype, device="cpu")
    return stored.permute([array.order.index(axis) for axis in range(len(array.order))])


def is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    return all(size < 2 or stride for size, stride in zip(value.shape, value.stride(), strict=True))


class View:
    """An array's items in the order in which they are stored. It keeps their memory alive."""

    def __init__(self, value: Any, array: Array, access: Access) -> None:
        self._item_bytes, self._access = array.item_bytes, access
        self.address: int | None = None  # if the stored bytes are just what lies there
        self._items: Any
        if isinstance(value, torch.Tensor):
            self._items = value.detach().permute(array.order)
            if value.is_conj() or value.is_neg():
                return
            if access.is_on_host(value) and self._items.is_contiguous():
                self.address = access.address(self._items)
            # As integers, every type can be copied, and no bit changes on the way.
            self._items = self._items.view(_INTEGERS.get(array.item_bytes, value.dtype))
        else:
            self._items = np.frombuffer(value, np.uint8) if type(value) is bytes else value.view()
            if self._items.flags.c_contiguous:
                self.address = self._items.ctypes.data

    def read(self, start: int, into: Buffer) -> None:
        if self.address is not None:
            self._access.copy(into.ctypes.data, self.address + start, len(into))
        elif isinstance(self._items, np.ndarray):
            into[:] = self._items.flat[self._range(start, into)].view(np.uint8)
        else:
            staged = self._stage(into)
            for slab, piece in self._pieces(start, staged):
                piece.copy_(slab)
            self._access.copy(into.ctypes.data, self._access.address(staged), len(into))

    def write(self, start: int, data: Buffer) -> None:
        if isinstance(self._items, np.ndarray):
            if self.address is not None:
                ctypes.memmove(self.address + start, data.ctypes.data, len(data))
            else:
                self._items.flat[self._range(start, data)] = data.view(self._items.dtype)
        elif self.address is not None and not self._access.managed:
            ctypes.memmove(self.address + start, data.ctypes.data, len(data))
            torch.autograd.graph.increment_version(self._items)
        else:  # an operator makes room for what it writes
            staged = self._stage(data)
            ctypes.memmove(self._access.address(staged), data.ctypes.data, len(data))
            with torch.inference_mode(self._items.is_inference()):
                for slab, piece in self._pieces(start, staged):
                    slab.copy_(piece)

    def _range(self, start: int, data: Buffer) -> slice:
        return slice(start // self._item_bytes, (start + len(data)) // self._item_bytes)

    def _stage(self, data: Buffer) -> torch.Tensor:
        return torch.empty(len(data) // self._item_bytes, dtype=self._items.dtype, device="cpu")

    def _pieces(
        self, start: int, flat: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        items = self._items.view(-1) if self._items.is_contiguous() else self._items
        first, done = start // self._item_bytes, 0
        for slab in _slabs(items, first, first + len(flat)):
            yield slab, flat[done : done + slab.numel()].view(slab.shape)
            done += slab.numel()


def _slabs(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that together hold the items from `start` to `stop`, counted row by row."""
    row_items = math.prod(tensor.shape[1:])
    while start < stop:
        row, within = divmod(start, row_items)
        if within == 0 and (rows := (stop - start) // row_items):
            yield tensor[row : row + rows]
            start += rows * row_items
        else:
            count = min(row_items - within, stop - start)
            yield from _slabs(tensor[row], within, within + count)
            start += count
