"""Recomputing on a GPU. Every access passes the gate, so a protection is only a flag."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from snugfit.memory.cuda.blocks import Block
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.operators import Operator
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.recompute.calls import Call, Edges, SmallCopy, Value, bytes_of
from snugfit.torch_internals import Handler, OperatorInfo, bare_kernels, is_ordinary, storage_bytes

_SUBJECT = "Recomputing a tensor"


class CudaBackend:
    """A `Backend`. A block's key is its number."""

    def __init__(self, vtensors: VTensors, launcher: Launcher) -> None:
        self.gpu = vtensors.gpu
        self.record = functools.partial(_GpuCall, self)
        self._vtensors, self._ledger, self._launcher = vtensors, vtensors.ledger, launcher

    def key(self, tensor: torch.Tensor) -> int:
        is_dense = is_ordinary(tensor, self.gpu.device.type)
        block = self._ledger.find(tensor.untyped_storage()) if is_dense else None
        return block.number if block else 0

    def own_references(self, number: int) -> int:
        block = self._ledger.blocks.get(number)
        return bool(block and block.held is not None)

    def protect(self, number: int) -> bool:
        if block := self._ledger.blocks.get(number):
            block.is_read_only = True
        return bool(block)

    def unprotect(self, number: int) -> None:
        blocks = self._ledger.blocks
        for block in filter(None, [blocks.get(number)] if number else blocks.values()):
            block.is_read_only = False

    def edges(self, storage: torch.UntypedStorage) -> None:
        return None

    def drop(self, number: int) -> bool:
        block = self._ledger.blocks.get(number)
        if not block or block.pins:
            return False
        self._vtensors.drop(block)
        return True

    def restore(self, number: int, storage: torch.UntypedStorage) -> None:
        block = self._ledger.blocks[number]
        if block.is_dropped:
            work = functools.partial(self._vtensors.restore, block, storage)
            self._launcher.run(_SUBJECT, self._blocks_of([storage]), work, block.size_bytes)

    def holding(
        self, storages: Iterable[torch.UntypedStorage]
    ) -> contextlib.AbstractContextManager[None]:
        return self._launcher.holding(_SUBJECT, self._blocks_of(storages))

    def run(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state: torch.Tensor | None = None,
    ) -> Any:
        self._vtensors.catch_up()
        operator = Operator(self.gpu, info, args, kwargs)
        blocks = self._launcher.blocks_of(operator.storages)
        return self._launcher.launch(operator, blocks, state).result

    def duplicate(
        self, storage: torch.UntypedStorage, edges: Edges | None = None
    ) -> torch.UntypedStorage:
        def work() -> torch.UntypedStorage:
            with bare_kernels():
                return bytes_of(storage).clone().untyped_storage()

        blocks = self._blocks_of([storage])
        size_bytes = blocks[0].size_bytes if blocks else storage_bytes(storage)
        copy = self._launcher.run(_SUBJECT, blocks, work, size_bytes)
        self._ledger.add(copy, is_new=True)
        return copy

    def lay_out(self, tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        def work() -> torch.Tensor:
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

        blocks = self._blocks_of([tensor.untyped_storage()])
        return self._launcher.run(_SUBJECT, blocks, work, tensor.nbytes)

    def _blocks_of(self, storages: Iterable[torch.UntypedStorage]) -> list[Block]:
        return list(filter(None, self._launcher.blocks_of(storages)))


class _GpuCall(Call):
    """A GPU's fused dropout and attention take no generator. Their replay borrows the device's,
    while every other thread's access to it waits."""

    __slots__ = ("_backend",)

    def __init__(
        self,
        backend: CudaBackend,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value],
        order: int,
    ) -> None:
        self._backend = backend
        super().__init__(info, args, kwargs, values, order, backend.gpu.device.type)

    def _repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any], run: Handler) -> Any:
        if self.draw and self._info.generator is None:
            return self._backend.run(self._info, args, kwargs, self.draw.state)
        return super()._repeat(args, kwargs, run)

    def _copy(self, tensor: torch.Tensor) -> SmallCopy:
        """Of its whole storage, which keeps its alignment."""
        backend, storage = self._backend, tensor.untyped_storage()
        if not backend.gpu.owns(storage):
            return super()._copy(tensor)
        copy, offset = backend.duplicate(storage), int(tensor.storage_offset())
        if self._info.row.hidden_writes or any(w for _, w in self._info.positional):
            return lambda: (backend.duplicate(copy), offset)
        return lambda: (copy, offset)
