"""Intercepting more than the CPU's backend needs, for memory that takes no page faults."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from snugfit.torch_internals.dispatch import (
    KEY_NAME,
    LOOPS_INSIDE,
    LOOPS_OVER_OPERATORS,
    Handler,
    OperatorInfo,
    hide_from_compiler,
    interceptor,
    operator_named,
    resumed,
    touches_memory,
)

_C: Any = torch._C

_VIEW = "aten::as_strided"  # every view that checks its storage's size ends here
_OWN_NAMESPACES = ("aten", "prim", "profiler")


class Gate(Protocol):
    device_type: str

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Runs one of torch's own kernels."""

    def run_foreign(self, run: Callable[[], Any], arguments: list[Any], /) -> Any:
        """Runs an operator from another library. The operators that it calls are intercepted."""

    def run_view(self, tensor: torch.Tensor, run: Callable[[bool], Any], is_sound: bool, /) -> Any:
        """`run(False)` skips the check of the storage's size, which only a sound view may."""


@contextlib.contextmanager
def gating(gate: Gate) -> Iterator[None]:
    """On this thread, on autograd's, and on those that start meanwhile."""
    hooks = interceptor()
    profile = threading.getprofile()

    def on_new_thread(*_: Any) -> None:
        sys.setprofile(profile)
        hooks.follow_gate()

    with contextlib.ExitStack() as stack:
        libraries: Any = {name: torch.library.Library(name, "IMPL") for name in _OWN_NAMESPACES}
        for library in libraries.values():
            stack.callback(library._destroy)
        for name in _C._dispatch_get_all_op_names():
            if (library := libraries.get(name.partition("::")[0])) and not touches_memory(name):
                entry: Callable[..., Any] = torch.library.fallthrough_kernel
                # These only call other operators on the CPU, but are kernels on a GPU.
                if name.startswith(LOOPS_OVER_OPERATORS) or touches_memory(name, "CUDA"):
                    entry = hooks.entry(name)
                elif name == _VIEW:
                    entry = _view_entry(gate)
                library.m.impl(name, KEY_NAME, entry, False)
        stack.callback(hooks.send_others_to, torch.library.fallthrough_kernel)
        hooks.send_others_to(_foreign_entry(gate))
        stack.callback(threading.setprofile, profile)
        threading.setprofile(on_new_thread)
        stack.callback(hooks.follow_gate)
        stack.callback(setattr, hooks, "gate", None)
        hooks.gate = _after_autocast(gate)
        hooks.follow_gate()
        yield


@functools.cache
def takes_lists(info: OperatorInfo) -> bool:
    """Whether it does the same to each of a model's tensors, and to each by itself."""
    return info.name in LOOPS_INSIDE or f"aten::{info.name}".startswith(LOOPS_OVER_OPERATORS)


def in_transform() -> bool:
    """Under `torch.func`, whose backward pass cannot be intercepted."""
    return bool(_C._are_functorch_transforms_active())


def _after_autocast(gate: Gate) -> Handler:
    """Autocast goes first, or the gate would not see it take a weight's copy from its cache."""
    device_type = gate.device_type
    keys = _C.DispatchKeySet(_C._parse_dispatch_key(f"Autocast{device_type.upper()}"))

    def is_cached(value: Any) -> bool:
        is_weight = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
        return is_weight and value.device.type == device_type

    def entry(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if info.is_autocast(device_type) and any(map(is_cached, args)) and not in_transform():
            with resumed():
                return _overload(info).redispatch(keys, *args, **kwargs)
        return gate(info, args, kwargs)

    return entry


@functools.cache
def _overload(info: OperatorInfo) -> Any:
    packet = getattr(torch.ops.aten, info.name)
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(overload for overload in overloads if operator_named(overload.name()) is info)


def _foreign_entry(gate: Gate) -> Callable[..., Any]:
    own_key = _C._parse_dispatch_key(KEY_NAME)

    def entry(keys: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return operator.redispatch(keys.remove(own_key), *args, **kwargs)

        with _C.DisableTorchFunction():
            return gate.run_foreign(run, [*args, *kwargs.values()])

    hide_from_compiler(entry)
    return entry


def _view_entry(gate: Gate) -> Callable[..., Any]:
    paused, as_strided = interceptor().paused, torch.ops.aten.as_strided.default._op
    reinterpret, below_autograd = (
        _C._dynamo.guards._reinterpret_tensor,
        _C.DispatchKey.ADInplaceOrView,
    )

    def entry(tensor: torch.Tensor, shape: Any, strides: Any, offset: int | None = None) -> Any:
        def run(checked: bool) -> Any:
            if checked:
                return as_strided(tensor, shape, strides, offset)
            further = 0 if offset is None else offset - tensor.storage_offset()
            return reinterpret(tensor, tuple(shape), tuple(strides), further)

        # Below autograd, the caller is `t`, `slice` or the like, which stays inside its tensor.
        is_sound = _C._dispatch_tls_is_dispatch_key_excluded(below_autograd)
        with paused(), _C.DisableTorchFunction():
            return gate.run_view(tensor, run, is_sound)

    hide_from_compiler(entry)
    return entry
