"""Wraps the methods that reach a storage's memory without the dispatcher."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from snugfit.memory.cuda.blocks import Block, Ledger
from snugfit.memory.cuda.device import Gpu
from snugfit.memory.cuda.gate import Gate
from snugfit.system.patching import diverted, removed, wrapped
from snugfit.torch_internals import (
    ADDRESS_GIVERS,
    STORAGE_READERS,
    STORAGE_TAKERS,
    STORAGE_WRITERS,
    interceptor,
    is_ordinary,
    storages_in,
    to_dlpack,
    without_overrides,
)

_Method = Callable[..., Any]

# No memory lies this high, so a kernel that is given such an address fails.
_FIRST_NAME, _NAME_BYTES = 2**62, 2**40
_NAMES = 2**21

# These functions of safetensors, Hugging Face and torch only compare addresses, to find ties.
_COMPARERS = {
    *("_is_complete", "_end_ptr", "_filter_shared_not_shared", "_find_disjoint", "_find_identical"),
    "flatten_parameters",
}
_COMPARING_PACKAGES = ("safetensors", "huggingface_hub", "transformers", "torch")


@contextlib.contextmanager
def patches(gpu: Gpu, ledger: Ledger, gate: Gate) -> Iterator[None]:
    def block_of(storage: torch.UntypedStorage) -> Block | None:
        """One that was made while the gate dozed has none yet."""
        if storage.device.type != "cuda" or not gpu.owns(storage):
            return ledger.find(storage)
        with gate.lock:
            return ledger.find_or_add(storage)

    def handing(take: Callable[[Iterable[torch.UntypedStorage]], None]) -> _Method:
        def hand(original: _Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
            with interceptor().paused(), without_overrides():
                take(storages_in(owner))
            return original(owner, *args, **kwargs)

        return hand

    give, export = handing(gate.leave_alone), handing(gate.export)

    def address(original: _Method, tensor: torch.Tensor) -> Any:
        if not (is_ordinary(tensor, gpu.device.type) and _is_caller_comparing()):
            return export(original, tensor)
        block = block_of(tensor.untyped_storage())
        offset_bytes = tensor.storage_offset() * tensor.element_size()
        return _name_of(block) + offset_bytes if block else original(tensor)

    def size(original: _Method, storage: torch.UntypedStorage) -> Any:
        block = ledger.find(storage)
        return block.size_bytes if block and not block.is_present else original(storage)

    def name(original: _Method, storage: torch.UntypedStorage) -> Any:
        """Savers tell tied tensors by their storage's address, and a real one would be reused."""
        block = block_of(storage)
        return _name_of(block) if block else original(storage)

    def reaching(*, writes: bool) -> _Method:
        def reach(original: _Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], slice) and not writes:  # it gives an alias
                return give(original, owner, *args, **kwargs)
            with without_overrides():
                own, others = list(storages_in(owner)), list(storages_in(args))
            may_allocate = original.__name__ in ("to", "cuda")
            if not (may_allocate or any(map(gpu.owns, own + others))):
                return original(owner, *args, **kwargs)
            with gate.lock:
                blocks = list(filter(None, map(ledger.find, own + others)))
                written = list(filter(None, map(ledger.find, own))) * writes
                return gate.reach(
                    "A storage", blocks, lambda: original(owner, *args, **kwargs), written
                )

        return reach

    tensor, storage = torch.Tensor, torch.UntypedStorage
    wires: list[tuple[object, tuple[str, ...], Any]] = [
        (tensor, ADDRESS_GIVERS, address),
        (tensor, ("__dlpack__",), export),
        (tensor, ("numpy",), give),
        (tensor, ("tolist",), reaching(writes=False)),
        (storage, STORAGE_TAKERS, give),
        (storage, STORAGE_READERS, reaching(writes=False)),
        (storage, STORAGE_WRITERS, reaching(writes=True)),
        (storage, ("nbytes", "size", "__len__"), size),
        (storage, ("data_ptr",), name),
    ]
    with contextlib.ExitStack() as stack:
        for owner, names, wrapper in wires:
            for method in names:
                stack.enter_context(wrapped(owner, method, wrapper))
        stack.enter_context(diverted(to_dlpack, export))
        for table in [key for key in vars(tensor) if "exchange_api" in key]:
            stack.enter_context(removed(tensor, table))  # DLPack's, so that `__dlpack__` is used
        yield


def _name_of(block: Block) -> int:
    return _FIRST_NAME + block.number % _NAMES * _NAME_BYTES


def _is_caller_comparing() -> bool:
    frame = inspect.currentframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "snugfit":
            name = frame.f_code.co_name
            if name == "<setcomp>" and frame.f_back:  # a frame of its own before Python 3.12
                name = frame.f_back.f_code.co_name
            return package in _COMPARING_PACKAGES and name in _COMPARERS
        frame = frame.f_back
    return False
