"""Makes tensors and other values out of a snapshot."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from snugfit.errors import BudgetError, SnapshotError
from snugfit.snapshots import access, tree
from snugfit.snapshots.arrays import View, new_array, numpy_dtype, torch_dtype
from snugfit.snapshots.reader import Readable, Sink
from snugfit.snapshots.records import Array
from snugfit.snapshots.tree import Special


def array_numbers(*trees: Any) -> list[int]:
    found = (special for data in trees for _, special in tree.specials(data))
    return sorted({special.value for special in found if special.tag == "array"})


def load_arrays(snapshot: Readable, numbers: Iterable[int]) -> dict[int, Any]:
    """New tensors, NumPy arrays and bytes."""
    arrays, values = snapshot.manifest.arrays, {}

    def sinks() -> Iterator[tuple[Array, Sink]]:
        # Each is made as late as it can be, or a budget would swap it out while it is still empty.
        for number in numbers:
            with _making(arrays[number].name):
                values[number] = new_array(arrays[number])
            yield arrays[number], View(values[number], arrays[number], access.current()).write

    snapshot.read(sinks())
    return {
        n: value.tobytes() if arrays[n].kind == "bytes" else value for n, value in values.items()
    }


def build(data: Any, arrays: dict[int, Any]) -> Any:
    """Plain data, with each object's state in its place."""
    with _making("a value"):
        return tree.resolve(data, functools.partial(_build, arrays))


def load(snapshot: Readable, data: Any) -> Any:
    return build(data, load_arrays(snapshot, array_numbers(data)))


def _build(arrays: dict[int, Any], special: Special) -> Any:
    match special.tag, special.value:
        case "array", number:
            return arrays[number]
        case "object", state:
            return state
        case "scalar", (dtype, data):
            return np.frombuffer(data, numpy_dtype(dtype))[0]
        case "sparse", (indices, values, shape, coalesced):
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case "size", sizes:
            return torch.Size(sizes)
        case "dtype", name:
            return torch_dtype(name)
        case "device", name:
            return torch.device(name)
    raise ValueError(special.tag)


@contextlib.contextmanager
def _making(subject: str) -> Iterator[None]:
    """torch and NumPy may lack a type, or the memory. That is no damage, so nothing falls back."""
    try:
        yield
    except BudgetError:
        raise
    except (RuntimeError, MemoryError, *tree.MALFORMED) as error:
        reason = str(error).partition("\n")[0][:200]
        raise SnapshotError(f"Loading {subject} failed: {reason}") from error
