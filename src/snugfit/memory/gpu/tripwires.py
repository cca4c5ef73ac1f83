"""Wraps the methods that reach a storage's memory without the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.dlpack

from snugfit.memory.gpu.blocks import Ledger
from snugfit.memory.gpu.device import Gpu
from snugfit.memory.gpu.tracer import Tracer
from snugfit.memory.tripwires import wrapped
from snugfit.torch_internals import (
    STORAGE_READERS,
    STORAGE_TAKERS,
    STORAGE_WRITERS,
    interceptor,
    storages_in,
    without_overrides,
)

_Method = Callable[..., Any]

# No memory lies this high, so a kernel that is given such an address fails.
_FIRST_NAME, _NAME_BYTES = 2**62, 2**40
_NAMES = 2**21


@contextlib.contextmanager
def tripwires(gpu: Gpu, ledger: Ledger, tracer: Tracer) -> Iterator[None]:
    def lend(original: _Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
        with interceptor().paused(), without_overrides():
            tracer.leave_alone(storages_in(owner))
        return original(owner, *args, **kwargs)

    def size(original: _Method, storage: torch.UntypedStorage) -> Any:
        block = ledger.find(storage)
        return block.size_bytes if block else original(storage)

    def name(original: _Method, storage: torch.UntypedStorage) -> Any:
        """Savers tell tied tensors by their storage's address, and a real one would be reused."""
        block = ledger.find(storage)
        return _FIRST_NAME + block.number % _NAMES * _NAME_BYTES if block else original(storage)

    def reaching(*, writes: bool) -> _Method:
        def reach(original: _Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], slice) and not writes:  # it gives an alias
                return lend(original, owner, *args, **kwargs)
            with without_overrides():
                own, others = list(storages_in(owner)), list(storages_in(args))
            may_allocate = original.__name__ in ("to", "cuda")
            if not (may_allocate or any(map(gpu.owns, own + others))):
                return original(owner, *args, **kwargs)
            with tracer.lock:
                blocks = list(filter(None, map(ledger.find, own + others)))
                written = list(filter(None, map(ledger.find, own))) * writes
                return tracer.reach(
                    "A storage", blocks, lambda: original(owner, *args, **kwargs), written
                )

        return reach

    tensor, storage = torch.Tensor, torch.UntypedStorage
    wires: list[tuple[object, tuple[str, ...], Any]] = [
        (tensor, ("data_ptr", "numpy", "__dlpack__"), lend),
        (tensor, ("tolist",), reaching(writes=False)),
        (torch.utils.dlpack, ("to_dlpack",), lend),
        (storage, STORAGE_TAKERS, lend),
        (storage, STORAGE_READERS, reaching(writes=False)),
        (storage, STORAGE_WRITERS, reaching(writes=True)),
        (storage, ("nbytes", "size", "__len__"), size),
        (storage, ("data_ptr",), name),
    ]
    with contextlib.ExitStack() as stack:
        for owner, names, wrapper in wires:
            for method in names:
                stack.enter_context(wrapped(owner, method, wrapper))
        yield
