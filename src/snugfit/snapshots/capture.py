"""Turns the user's state into a draft, and refuses what cannot be stored. No array is copied."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from snugfit.errors import SnapshotError
from snugfit.optimizer_state import MOMENTS
from snugfit.snapshots import tree
from snugfit.snapshots.access import Access
from snugfit.snapshots.arrays import View, describe_array, dtype_name, is_plain_dtype
from snugfit.snapshots.manifest import MAX_DIMENSIONS, MAX_TEXT_BYTES, require_few_chunks
from snugfit.snapshots.records import Array
from snugfit.snapshots.stateful import get_random_state, stateful
from snugfit.snapshots.tree import Keys, Special
from snugfit.snapshots.writer import Draft
from snugfit.units import KIB, format_size

_MAX_INLINE_BYTES = KIB
_MAX_PLAIN_BYTES = MAX_TEXT_BYTES // 4  # the rest is for the list of chunks


def capture(
    step: int, state: Any, access: Access, *, pin: bool, round_moments: bool
) -> tuple[Draft, list[View]]:
    converter = _Converter(access, round_moments)
    encoded = tree.encode(state, converter)
    random = tree.encode(get_random_state(), converter, ("<random>",))
    if len(json.dumps(encoded)) > _MAX_PLAIN_BYTES:
        raise SnapshotError(
            f"The state's plain values take over {format_size(_MAX_PLAIN_BYTES)} as text. "
            "Keep long lists of numbers in tensors or arrays."
        )
    require_few_chunks(converter.arrays)
    return Draft(step, pin, encoded, random, tuple(converter.arrays)), converter.views


def identity(value: Any, access: Access) -> tuple[Any, ...]:
    """Equal for two tensors that are the same items, as tied weights are."""
    if not isinstance(value, torch.Tensor) or not value.numel():
        return (id(value),)
    place: tuple[int, ...]
    if access.is_on_host(value):
        place = (access.address(value),)
    else:
        place = id(value.untyped_storage()), int(value.storage_offset())
    return place, value.stride(), value.dtype, value.shape, value.is_conj(), value.is_neg()


def tensor_problem(tensor: torch.Tensor) -> str | None:
    """What keeps a tensor from being plain items in memory."""
    problems = {
        "a lazy module's tensor that has no shape yet": torch.nn.parameter.is_lazy(tensor),
        "a meta tensor": tensor.is_meta,
        "a quantized tensor": tensor.is_quantized,
        "a nested tensor": tensor.is_nested,
        f"a tensor in the layout {tensor.layout}": tensor.layout != torch.strided,
        f"a {type(tensor).__name__}, which has its own operators": (
            type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ),
    }
    return next((problem for problem, found in problems.items() if found), None)


class _Converter:
    def __init__(self, access: Access, round_moments: bool) -> None:
        self.arrays: list[Array] = []
        self.views: list[View] = []
        self._access, self._round_moments = access, round_moments
        # Each value is kept, so that no other can take its identity.
        self._numbers: dict[tuple[Any, ...], tuple[int, Any]] = {}
        self._optimizers: set[str] = set()

    def __call__(self, value: Any, keys: Keys) -> Special | None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, keys)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, keys)
        if type(value) is bytes and len(value) > _MAX_INLINE_BYTES:
            return self._array(value, keys)
        if isinstance(value, torch.Size):
            return Special("size", tuple(value))
        if isinstance(value, torch.dtype):
            return Special("dtype", dtype_name(value))
        if isinstance(value, torch.device):
            return Special("device", str(value))
        if owner := stateful(value):
            return Special("object", owner.get())
        if isinstance(value, Mapping) and "state" in value and "param_groups" in value:
            self._optimizers.add(tree.dotted((*keys, "state")))
        return None

    def _tensor(self, tensor: torch.Tensor, keys: Keys) -> Special:
        if tensor.layout == torch.sparse_coo and not tensor.is_meta:
            # Coalescing would add its values up in another order than training does.
            parts = tensor._indices(), tensor._values()
            return Special("sparse", (*parts, tuple(tensor.shape), tensor.is_coalesced()))
        if problem := tensor_problem(tensor):
            raise _refusal(keys, problem)
        if tensor.ndim > MAX_DIMENSIONS:
            raise _refusal(keys, f"a tensor of {tensor.ndim} dimensions")
        return self._array(tensor, keys)

    def _numpy(self, value: Any, keys: Keys) -> Special:
        if value.dtype.char in "gG":  # its bytes mean one number on x86-64, and another on aarch64
            raise _refusal(keys, "a NumPy long double")
        if isinstance(value, np.generic) and is_plain_dtype(np.asarray(value).dtype):
            return Special("scalar", (np.asarray(value).dtype.str, np.asarray(value).tobytes()))
        if not is_plain_dtype(value.dtype):
            raise _refusal(keys, f"a NumPy array of the type {value.dtype}")
        if type(value) not in (np.ndarray, np.memmap):  # a mask, say, would be lost
            raise _refusal(keys, f"a {type(value).__name__}")
        return self._array(value, keys)

    def _array(self, value: Any, keys: Keys) -> Special:
        array = describe_array(value, tree.dotted(keys))
        if self._round_moments and array.dtype == "float32" and self._is_moment(keys):
            array = array._replace(rounded=True)
        key = *identity(value, self._access), array.rounded
        if key not in self._numbers:
            self._numbers[key] = len(self.arrays), value
            self.arrays.append(array)
            self.views.append(View(value, array, self._access))
        return Special("array", self._numbers[key][0])

    def _is_moment(self, keys: Keys) -> bool:
        return len(keys) > 2 and keys[-1] in MOMENTS and tree.dotted(keys[:-2]) in self._optimizers


def _refusal(keys: Keys, subject: str) -> SnapshotError:
    return SnapshotError(f"{tree.describe(keys)} is {subject}, which a snapshot cannot hold.")
