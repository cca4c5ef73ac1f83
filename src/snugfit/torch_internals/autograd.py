"""What autograd has saved, and who else holds it."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_C: Any = torch._C


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def clipping_norm() -> float | None:
    """The `max_norm` of the `clip_grad_norm_` that the caller is inside, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad":
            return float(frame.f_locals.get("max_norm", 0))
    return None


def saved_tensors(node: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """What a built-in node keeps as it is, with the base of each view. Nothing is unpacked."""
    for name in _slot_names(node.__class__):
        slots = getattr(node, name)
        for slot in slots if type(slots) is tuple else (slots,):
            if slot.unpack_hook is None and (tensor := slot.data) is not None:
                yield tensor, tensor._base


def saved_in_graphs(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """What the built-in nodes behind these keep."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            with contextlib.suppress(RuntimeError):  # its backward has run, and has freed them
                yield from (tensor for tensor, _ in saved_tensors(node))


def saved_self(node: Any) -> torch.Tensor | None:
    """The first argument. For an operator that works in place, autograd has made a copy."""
    slot = node._raw_saved_self if "_raw_saved_self" in _slot_names(node.__class__) else None
    return slot.data if slot and slot.unpack_hook is None else None


def references(reference: weakref.ref[torch.Tensor]) -> tuple[int, int] | None:
    """How many owners a tensor has in C++ and in Python, each plus a constant. None if dead."""
    tensor: Any = reference()
    if tensor is None:
        return None
    tensor._fix_weakref()
    return tensor._use_count(), sys.getrefcount(tensor)


def storage_users(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The same for a storage, whose owners in C++ are tensors."""
    return _C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def is_built_in(kind: type) -> bool:
    """Whether this type of node is torch's own, and not a custom function's."""
    return not issubclass(kind, _C._FunctionBase)


@functools.cache
def _slot_names(kind: type) -> tuple[str, ...]:
    if not is_built_in(kind):
        return ()
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
