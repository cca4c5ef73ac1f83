"""Standing in for the CPU's kernels.

The stand-ins sit at `BackendSelect`, the last key before the backends, which torch uses only for
operators without tensors. So they see each call after autograd, autocast, modes and subclasses, and
torch's own kernels stay registered.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from snugfit.torch_internals.dispatch import hide_from_compiler

_C: Any = torch._C

# Takes an operator's name and arguments, and a function that runs torch's own kernel on them.
Override = Callable[[str, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


@contextlib.contextmanager
def standing_in(namespace: str, entries: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """On every thread. Each entry gets the dispatch keys, and then its operator's arguments."""
    library: Any = torch.library.Library(namespace, "IMPL")
    try:
        for name, entry in entries.items():
            hide_from_compiler(entry)
            # A forked child still has its parent's.
            library.impl(name, entry, "BackendSelect", with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def overriding(names: Collection[str], override: Override) -> Iterator[None]:
    """Names are such as "aten::mm". One of snugfit's own need not be defined yet."""
    with contextlib.ExitStack() as stack:
        for namespace in {name.partition("::")[0] for name in names}:
            own = [name for name in names if name.startswith(f"{namespace}::")]
            stack.enter_context(standing_in(namespace, {n: _entry(n, override) for n in own}))
        yield


def gives_channels_last(
    images: torch.Tensor, weight: torch.Tensor, settings: Sequence[Any]
) -> bool:
    """Whether torch lays out so the output and the gradients of this convolution, which is 2-D."""
    backend = _C._select_conv_backend(images, weight, None, *settings)
    form = _C._conv_determine_backend_memory_format(images, weight, backend)
    return bool(form == torch.channels_last)


def _entry(name: str, override: Override) -> Callable[..., Any]:
    redispatch = functools.cache(
        lambda: functools.reduce(getattr, name.split("::"), torch.ops).default.redispatch
    )
    own_key = _C.DispatchKey.BackendSelect

    def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            below = keys.remove(own_key)
            return override(name, args, kwargs, lambda: redispatch()(below, *args, **kwargs))

    return entry
