"""Seeing the calls of `torch.distributed`, from Python and from C++ such as DDP's reducer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from snugfit.torch_internals.dispatch import interceptor
from snugfit.torch_internals.overrides import standing_in
from snugfit.torch_internals.requirements import require

_C: Any = torch._C

_BETWEEN_TWO = {"send", "recv_", "recv_any_source_"}
_IN_PLACE = {"allreduce_", "broadcast_", "barrier", "monitored_barrier_"}


class Collective(NamedTuple):
    name: str
    tensors: list[torch.Tensor]
    start: Callable[[], Any]  # returns its `torch.distributed.Work`, or None if it has ended

    @property
    def is_between_two(self) -> bool:
        """Only its caller may wait for it: gloo's wait cannot be repeated."""
        return self.name in _BETWEEN_TWO

    @property
    def has_own_buffers(self) -> bool:
        """Whether gloo may allocate tensors for it, on threads of its own."""
        is_plain = all(t.layout == torch.strided and t.is_contiguous() for t in self.tensors)
        return not (self.is_between_two or (self.name in _IN_PLACE and is_plain))


@contextlib.contextmanager
def overriding_collectives(handler: Callable[[Collective], None]) -> Iterator[None]:
    """On every thread, just before the backend. `handler` must start the call."""
    if torch.distributed.is_available():
        require("collectives")
    entries = {
        name: _entry(name.removeprefix("c10d::"), handler)
        for name in _C._dispatch_get_all_op_names()
        if name.startswith("c10d::") and "." not in name
    }
    with standing_in("c10d", entries):
        yield


def _entry(name: str, handler: Callable[[Collective], None]) -> Callable[..., Any]:
    redispatch = getattr(torch.ops.c10d, name).default.redispatch

    def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = None

        def start() -> Any:
            nonlocal result
            result = redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args, **kwargs)
            work = result[-1] if isinstance(result, tuple) else result
            return None if work is None else _C._distributed_c10d.Work.unbox(work)

        # gloo's threads may inherit this thread's dispatch keys, and are not to be traced.
        with _C.DisableTorchFunction(), interceptor().paused():
            handler(Collective(name, list(_tensors_in(args)), start))
        return result

    return entry


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
