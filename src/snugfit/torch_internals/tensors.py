"""Finding tensors, and the memory behind them."""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C

COMMON_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))

# The methods that replace a storage's memory without the dispatcher.
STORAGE_REPLACERS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")

# `data_ptr`, without the tripwire on it.
tensor_address: Callable[[torch.Tensor], int] = _C.TensorBase.data_ptr
storage_address: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The dense CPU tensors that hold the data of any tensor, as far as they can be found."""
    keys = _C._dispatch_keys(tensor)
    if keys.has(_C.DispatchKey.Python):
        for name in getattr(tensor, "__tensor_flatten__", lambda: ((), None))()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain_tensors(inner)
    elif _C._functorch.is_functorch_wrapped_tensor(tensor):
        yield from plain_tensors(_C._functorch.get_unwrapped(tensor))
    elif (
        keys.has(_C.DispatchKey.CPU)
        and not keys.has(_C.DispatchKey.Functionalize)
        and _C._has_storage(tensor)
        and not tensor._is_zerotensor()
    ):
        yield tensor


def existing_tensors() -> Iterator[torch.Tensor]:
    """The plain tensors that Python can reach, and their gradients."""
    with _C.DisableTorchFunction():
        # Not `isinstance`, which would wake every lazy module and proxy in the process.
        for tensor in [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]:
            yield from plain_tensors(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                yield from plain_tensors(tensor.grad)


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether a driver has pinned this memory. Asking must not start the driver."""
    started = any(
        module.is_initialized()
        for name in ("torch.cuda", "torch.xpu", "torch.mtia")
        if (module := sys.modules.get(name))
    )
    return started and tensor.is_pinned()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is dense CPU memory, of which type, shape and strides say all there is to say."""
    return type(tensor) in COMMON_TYPES and _C._dispatch_keys(tensor).raw_repr() in _ORDINARY_KEYS


def _keys_of_a_new_tensor(inference: bool) -> int:
    with torch.inference_mode(inference):
        return int(_C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr())


_ORDINARY_KEYS = frozenset(map(_keys_of_a_new_tensor, (False, True)))
