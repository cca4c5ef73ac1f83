"""Operators of snugfit's own, which are intercepted, planned and recomputed as torch's are."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from snugfit.torch_internals.dispatch import KEY_NAME, OWN_NAMESPACE, interceptor

_Kernels = dict[str, Callable[..., Any]]  # by their dispatch keys


def define_operator(
    schema: str, kernels: _Kernels, outline: Callable[..., Any], function: Any
) -> Callable[..., torch.Tensor]:
    """`outline` gives its result on the meta device. Its facts go in the operator table.

    `function` is its `autograd.Function`, whose `forward` gets a callable for the rest of the
    dispatch before the arguments. `register_autograd` would take longer than a small product.
    """
    library, name = _library(), schema.partition("(")[0]
    operator = _define(schema, {**kernels, "Meta": outline})

    def below_autograd(*args: Any) -> torch.Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args)

    def with_autograd(*args: Any) -> Any:
        needs_node = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        return function.apply(below_autograd, *args) if needs_node else below_autograd(*args)

    library.impl(name, with_autograd, "Autograd")
    return operator


def define_update(
    schema: str, kernel: Callable[..., Any], outline: Callable[..., Any]
) -> Callable[..., torch.Tensor]:
    """An operator with no gradient, whose kernel is torch's own operators on any device."""
    return _define(schema, {"CompositeExplicitAutograd": kernel, "Meta": outline})


def parallel_for_address() -> int | None:
    """Of the C function that runs a callback on torch's threads."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def _define(schema: str, kernels: _Kernels) -> Callable[..., torch.Tensor]:
    library, name = _library(), schema.partition("(")[0]
    # The key is only ever on once there is an interceptor, and making one takes time.
    entry = functools.cache(lambda: interceptor().entry(f"{OWN_NAMESPACE}::{name}"))
    library.define(schema)
    for backend, kernel in kernels.items():
        library.impl(name, kernel, backend)
    library.m.impl(name, KEY_NAME, lambda *args: entry()(*args), False)
    operator: Callable[..., torch.Tensor] = getattr(getattr(torch.ops, OWN_NAMESPACE), name).default
    return operator


@functools.cache
def _library() -> Any:
    return torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
