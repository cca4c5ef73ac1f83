"""torch's own CUDA build, over the library of `mock_cuda.c`, which `make cuda-mock` preloads.

The allocator, streams, generators, autograd's threads and the host's part of each kernel are real.
The kernels themselves do nothing. So after each operator, another process gives its results their
values, with the CPU's kernel on the card's memory. There is no cuDNN, and no fused attention.
"""

import ctypes
import functools
import gc
import mmap
import multiprocessing
import os
import resource
import threading
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from snugfit.system.signals import Uninterrupted
from snugfit.torch_internals import bare_kernels, operator_named, tensor_address
from snugfit.torch_internals.dispatch import touches_memory
from snugfit.torch_internals.overrides import standing_in
from snugfit.units import MIB

_SPACE_BYTES = 2**43
_KEYS, _has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
_NUMBERS = {float: torch.float64, int: torch.int64, bool: torch.bool}

_COMPOSITE_KERNELS = "copy_", "convolution", "convolution_backward"
# These only allocate, or copy in a way that the library does.
_WHOLE = "resize_", "resize_as_", "set_", "_local_scalar_dense", "record_stream", "is_set_to"


class State(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("total_bytes", "is_jetson", "base", "file", "used_bytes", "peak_bytes")
    )


def is_preloaded():
    return hasattr(ctypes.CDLL(None), "mock_open")


def open_card(total_mib, *, is_jetson=False):
    """Before CUDA starts. Returns the library's `State`."""
    library = ctypes.CDLL(None)
    library.mock_open(ctypes.c_int64(total_mib * MIB), is_jetson)
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    return State.in_dll(library, "mock_card")


class _OnCard(NamedTuple):
    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _OnHost(NamedTuple):
    data: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]


def _is_leaf(value):
    return isinstance(value, _OnCard | _OnHost | torch.Size)


def _send(value):
    if isinstance(value, torch.Generator | torch.device):
        return None
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda:
        return _OnCard(tensor_address(value), value.dtype, tuple(value.shape), value.stride())
    data = ctypes.string_at(tensor_address(dense := value.contiguous()), dense.nbytes)
    return _OnHost(data, value.dtype, tuple(value.shape))


def _receive(value, memory=None, base=0):
    if not isinstance(value, _OnCard | _OnHost):
        return value
    if 0 in value.shape:
        return torch.empty(value.shape, dtype=value.dtype)
    if isinstance(value, _OnHost):
        return torch.frombuffer(bytearray(value.data), dtype=value.dtype).view(value.shape)
    assert 0 <= value.address - base < _SPACE_BYTES, "a kernel was given an illegal address"
    last = sum((n - 1) * stride for n, stride in zip(value.shape, value.strides, strict=True))
    flat = torch.frombuffer(memory, dtype=value.dtype, count=last + 1, offset=value.address - base)
    return flat.as_strided(value.shape, value.strides)


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


class Processor:
    """Once made, it computes for the card for as long as this process lives."""

    def __init__(self, state):
        self._pipe, far_end = multiprocessing.Pipe()
        if (child := os.fork()) == 0:  # twice, since a budget counts a process's children
            try:
                if os.fork() == 0:
                    self._pipe.close()
                    _serve(far_end, state)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        self._lock, self._thread = threading.Lock(), threading.local()
        self._registered = standing_in("aten", {n: self._entry_of(n) for n in _kernel_names()})
        self._registered.__enter__()

    def _entry_of(self, name):
        return lambda keys, *args, **kwargs: self._enter(name, keys, args, kwargs)

    def _enter(self, name, keys, args, kwargs):
        keys = keys.remove(_KEYS.BackendSelect)
        with torch._C.DisableTorchFunction():
            kernel, args = _kernel_for(name, keys, args)
            is_dense = keys.highestPriorityTypeId() == _KEYS.CUDA
            is_inside = getattr(self._thread, "is_inside", False)  # of a kernel
            if (is_inside and not _is_telling(name)) or not is_dense or _is_transfer(name, args):
                return kernel(*args, **kwargs)
            try:
                self._thread.is_inside = True
                return self._run(name, kernel, args, kwargs)
            finally:
                self._thread.is_inside = is_inside

    def _run(self, name, kernel, args, kwargs):
        operator, is_telling = _operator(name), _is_telling(name)
        seed = None
        if torch.Tag.nondeterministic_seeded in operator.tags:
            given = (v for v in (*args, *kwargs.values()) if isinstance(v, torch.Generator))
            generator = next(given, torch.cuda.default_generators[0])
            seed = hash((generator.initial_seed(), generator.get_offset()))
        result = None if is_telling else kernel(*args, **kwargs)
        with bare_kernels():
            call = tree_map(_send, (args, kwargs, result), is_leaf=_is_leaf)
            with self._lock, Uninterrupted():
                self._pipe.send((name, seed, is_telling, *call))
                failure, told = self._pipe.recv()
            if failure:
                raise RuntimeError(f"{name} on the mock: {failure}")
            return tree_map(_onto_card, told, is_leaf=_is_leaf) if is_telling else result


def _kernel_for(name, keys, args):
    """A tensor that wraps a number arrives as that number, which few operators take back."""
    operator, key = _operator(name), keys.highestPriorityTypeId()
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name.partition(".")[0])
    if takes_numbers and key in (_KEYS.CPU, _KEYS.CUDA) and _has_kernel(operator.name(), key):
        return functools.partial(operator._op_dk, key), args
    places = dict(operator_named(f"aten::{name}").positional)
    with bare_kernels():
        args = [
            torch.tensor(arg, dtype=_NUMBERS[type(arg)])
            if type(arg) in _NUMBERS and at in places
            else arg
            for at, arg in enumerate(args)
        ]
    return functools.partial(operator.redispatch, keys), args


def _onto_card(value):
    return _receive(value).cuda() if isinstance(value, _OnHost) else value


def _is_telling(name):
    """The host waits for these to say how large their result is, or what it is."""
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return not tags.isdisjoint(_operator(name).tags) and not name.startswith("index")


def _is_transfer(name, args):
    """It may call other operators, which get their values one by one."""
    return name == "copy_" and not all(isinstance(t, torch.Tensor) and t.is_cuda for t in args[:2])


def _kernel_names():
    for name in torch._C._dispatch_get_all_op_names():
        own = name.removeprefix("aten::")
        computes = touches_memory(name, "CUDA") or own.startswith("_foreach")
        is_kernel = _has_kernel(name, "CUDA") or own in _COMPOSITE_KERNELS
        is_left = _has_kernel(name, "BackendSelect") or own.partition(".")[0] in _WHOLE
        if own != name and computes and is_kernel and not is_left:
            yield own


def _serve(pipe, state):
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    gc.disable()
    torch.use_deterministic_algorithms(False)
    memory = mmap.mmap(state.file, _SPACE_BYTES)
    receive = functools.partial(_receive, memory=memory, base=state.base)
    while True:
        name, seed, is_telling, *call = pipe.recv()
        try:
            args, kwargs, places = tree_map(receive, call, is_leaf=_is_leaf)
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            if name in ("mm", "addmm", "bmm") and args[0].element_size() == 2:
                args = [arg.float() for arg in args]  # the CPU would take minutes
            results = _operator(name)(*args, **kwargs)
            for place, result in zip(tree_leaves(places), tree_leaves(results), strict=False):
                if torch.is_tensor(place) and place is not result and result is not None:
                    place.copy_(result if result.numel() == place.numel() else 0)
            pipe.send((None, tree_map(_send, results) if is_telling else None))
        except Exception as error:
            pipe.send((repr(error), None))
