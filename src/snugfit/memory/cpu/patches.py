"""Wraps the few methods by which a storage's memory leaves torch, or changes, unseen.

None of them is needed for an access to read or write the right bytes. They keep system calls on
exported memory from failing, and keep the core from managing memory that has been freed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core
from snugfit.system.patching import diverted, replaced, wrapped
from snugfit.torch_internals import (
    ADDRESS_GIVERS,
    STORAGE_REPLACERS,
    plain_tensors,
    storage_address,
    storages_in,
    to_dlpack,
    without_overrides,
)

_Method = Callable[..., Any]


@contextlib.contextmanager
def patches(core: Core, adopter: Adopter) -> Iterator[None]:
    def export(tensor: torch.Tensor) -> list[int]:
        storages = (plain.untyped_storage() for plain in plain_tensors(tensor))
        return [
            block for s in storages if (block := core.export_block(storage_address(s), s.nbytes()))
        ]

    def numpy(original: _Method, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        array = original(tensor, *args, **kwargs)
        for block in export(tensor):  # every view of the array keeps it alive
            core.when_freed(array, core.end_export, block)
        return array

    def dlpack(original: _Method, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        export(tensor)  # for good: nothing says when the borrower is done
        return original(tensor, *args, **kwargs)

    def data_ptr(original: _Method, owner: Any) -> Any:
        address = original(owner)
        if type(address) is int:
            core.expose(address, size_bytes := _size_bytes(owner))
            if size_bytes >= adopter.smallest_bytes:
                with without_overrides():
                    adopter.addressed.update(storages_in(owner))
        return address

    def replace(original: _Method, storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == "cpu":
            adopter.disown(storage)
        return original(storage, *args, **kwargs)

    def from_file(filename: Any, shared: bool = False, *args: Any, **kwargs: Any) -> Any:
        storage: Any = map_file(filename, shared, *args, **kwargs)
        if not shared and storage.nbytes():
            core.watch_file(storage_address(storage), storage.nbytes())
            core.when_freed(storage, core.unwatch_file, storage_address(storage))
        return storage

    map_file = torch.UntypedStorage.from_file
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(torch.Tensor, "numpy", numpy))
        stack.enter_context(wrapped(torch.Tensor, "__dlpack__", dlpack))
        stack.enter_context(diverted(to_dlpack, dlpack))
        for name in ADDRESS_GIVERS:
            stack.enter_context(wrapped(torch.Tensor, name, data_ptr))
        stack.enter_context(wrapped(torch.UntypedStorage, "data_ptr", data_ptr))
        for name in STORAGE_REPLACERS:
            stack.enter_context(wrapped(torch.UntypedStorage, name, replace))
        stack.enter_context(replaced(torch.UntypedStorage, "from_file", staticmethod(from_file)))
        yield


def _size_bytes(owner: torch.Tensor | torch.UntypedStorage) -> int:
    if isinstance(owner, torch.UntypedStorage):
        return owner.nbytes()
    return next((tensor.nbytes for tensor in plain_tensors(owner)), 0)
