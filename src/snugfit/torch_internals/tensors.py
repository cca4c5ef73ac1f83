"""Finding tensors, and the memory behind them."""

import ctypes
import functools
import gc
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from snugfit.torch_internals.dispatch import bare_kernels

_C: Any = torch._C

COMMON_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))

ADDRESS_GIVERS = tuple(
    name for name in ("data_ptr", "const_data_ptr") if hasattr(torch.Tensor, name)
)

# The methods that replace a storage's memory without the dispatcher.
STORAGE_REPLACERS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")

# In `torch.cuda`. torch's C++ looks it up anew before it makes its first tensor on a GPU.
CUDA_STARTER = "_lazy_init"

without_overrides: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction

to_dlpack: Callable[..., Any] = _C._to_dlpack

# `data_ptr`, without snugfit's patch.
tensor_address: Callable[[torch.Tensor], int] = _C.TensorBase.data_ptr
storage_address: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr
storage_bytes: Callable[[torch.UntypedStorage], int] = _C.StorageBase.nbytes
resize_storage: Callable[[torch.UntypedStorage, int], Any] = _C.StorageBase.resize_

# The methods that reach a storage's bytes, or give them away, without the dispatcher.
STORAGE_READERS = ("__getitem__", "_write_file", "clone", "to", "cuda")
STORAGE_WRITERS = ("__setitem__", "copy_", "fill_", "_set_from_file", "_byteswap")
STORAGE_TAKERS = ("resize_", "_share_cuda_")


class Facade(torch.Tensor):
    """A subclass with no memory. Before it is written or aliased, it takes some in a tensor."""

    @abstractmethod
    def behind(self) -> torch.Tensor | None:
        """That tensor, if there is one yet."""

    @abstractmethod
    def take_memory(self) -> None: ...


def generator_address(generator: Any) -> int:
    """Of its `c10::GeneratorImpl`."""
    return int(generator._cdata)


def without_memory(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It has this type, shape and strides, and an empty storage."""
    with bare_kernels():
        nothing = torch.empty(0, dtype=like.dtype, device=device)
        tensor: torch.Tensor = _C._dynamo.guards._reinterpret_tensor(
            nothing, tuple(like.shape), like.stride(), 0
        )
    return tensor


def swap_memory(one: Any, other: Any) -> bool:
    """Of two storages. False in an older torch, which cannot."""
    if swap := getattr(one, "_swap_data_ptr_", None):
        swap(other)
    return bool(swap)


def wrapper_tensor(
    kind: type[torch.Tensor],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
) -> Any:
    """A tensor of a subclass, with no memory. Its `__torch_dispatch__` does all."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def swap_keeping_hooks(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`swap_tensors` leaves hooks bound to the old values, and takes attributes away with them."""
    attributes = dict(vars(tensor))
    hooks = {n: getattr(tensor, n) for n in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch.utils.swap_tensors(tensor, other)
    vars(tensor).update(attributes)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


def cpu_address(tensor: torch.Tensor) -> int:
    """0 unless it is ordinary. An override would call the patched `data_ptr`, which pins it."""
    with without_overrides():
        return tensor_address(tensor) if is_ordinary(tensor) else 0


def glimpse(tensor: torch.Tensor) -> tuple[int, bytes]:
    """It changes with nearly any write to a whole tensor, even through `.data` on the CPU."""
    address = 0 if 0 in tensor.stride() else cpu_address(tensor)
    return tensor._version, ctypes.string_at(address, min(tensor.nbytes, 64)) if address else b""


def argument_roles(operator: Any) -> Iterator[tuple[str, bool, bool]]:
    """Each argument's name, whether a result may share its memory, and whether it is written."""
    for argument in operator._schema.arguments:
        alias = argument.alias_info
        yield argument.name, bool(alias), bool(alias and alias.is_write)


def current_raw_stream(device_index: int) -> int:
    """`torch.cuda.current_stream` takes longer than a small kernel."""
    return int(_C._cuda_getCurrentRawStream(device_index))


def expands_segments() -> bool:
    """Whether CUDA's allocator is set to `expandable_segments`."""
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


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


def storages_in(value: Any) -> Iterator[torch.UntypedStorage]:
    """Behind any argument, on any device, as far as they can be found."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from storages_in(item)
    elif isinstance(value, torch.UntypedStorage):
        yield value
    elif isinstance(value, torch.TypedStorage):
        yield value._untyped_storage
    elif not isinstance(value, torch.Tensor):
        return
    elif _C._functorch.is_functorch_wrapped_tensor(value):
        yield from storages_in(_C._functorch.get_unwrapped(value))
    elif isinstance(value, Facade) and (behind := value.behind()) is not None:
        yield from storages_in(behind)
    elif value.layout == torch.sparse_coo:
        yield from storages_in((value._indices(), value._values()))
    elif value.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from storages_in((value.crow_indices(), value.col_indices(), value.values()))
    elif value.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from storages_in((value.ccol_indices(), value.row_indices(), value.values()))
    elif _C._dispatch_keys(value).has(_C.DispatchKey.Python) and (
        inner := [item for item in vars(value).values() if isinstance(item, torch.Tensor)]
    ):
        yield from storages_in(inner)
    elif _C._has_storage(value):
        with without_overrides():  # a frozen weight's own method would decode it
            storage = _C.TensorBase.untyped_storage(value)
        yield storage


def existing_tensors() -> Iterator[torch.Tensor]:
    """The tensors that Python can reach, and their gradients."""
    with _C.DisableTorchFunction():
        # Not `isinstance`, which would wake every lazy module and proxy in the process.
        for tensor in [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]:
            yield tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield tensor.grad


def release_pinned_memory() -> None:
    """torch keeps pinned buffers for reuse until it is told this."""
    _C._host_emptyCache()


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether a driver has pinned this memory. Asking must not start the driver."""
    started = any(
        module.is_initialized()
        for name in ("torch.cuda", "torch.xpu", "torch.mtia")
        if (module := sys.modules.get(name))
    )
    return started and tensor.is_pinned()


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def is_ordinary(tensor: torch.Tensor, device_type: str = "cpu") -> bool:
    """Whether it is dense memory there, of which type, shape and strides say all there is."""
    keys = _ordinary_keys(device_type)
    return type(tensor) in COMMON_TYPES and _C._dispatch_keys(tensor).raw_repr() in keys


@functools.cache
def _ordinary_keys(device_type: str) -> frozenset[int]:
    def keys(inference: bool) -> int:
        with torch.inference_mode(inference):
            return int(_C._dispatch_keys(torch.empty(0, device=device_type)).raw_repr())

    with bare_kernels():
        return frozenset(map(keys, (False, True)))
