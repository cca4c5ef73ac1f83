"""Recomputing on a GPU. Every access passes the gate, so a fence is only a flag."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from snugfit.memory.gpu.blocks import Block
from snugfit.memory.gpu.launcher import Launcher
from snugfit.memory.gpu.operators import Operator
from snugfit.memory.gpu.vtensors import VTensors
from snugfit.memory.recompute.calls import Call, Edges, SmallCopy, Value, bytes_of
from snugfit.memory.recompute.replayable import UNMARKED_WRITES
from snugfit.torch_internals import Handler, Kernel, bare_kernels, is_ordinary, storage_bytes

_SUBJECT = "Recomputing a tensor"


class GpuGround:
    """A `Ground`. A block's key is its number."""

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

    def seal(self, number: int) -> bool:
        if block := self._ledger.blocks.get(number):
            block.is_sealed = True
        return bool(block)

    def unseal(self, number: int) -> None:
        blocks = self._ledger.blocks
        for block in filter(None, [blocks.get(number)] if number else blocks.values()):
            block.is_sealed = False

    def edges(self, storage: torch.UntypedStorage) -> None:
        return None

    def drop(self, number: int) -> bool:
        block = self._ledger.blocks.get(number)
        if not block or block.pins:
            return False
        self._vtensors.drop(block)
        return True

    def refill(self, number: int, storage: torch.UntypedStorage) -> None:
        block = self._ledger.blocks[number]
        if block.is_dropped:
            work = functools.partial(self._vtensors.refill, block, storage)
            self._launcher.run(_SUBJECT, self._blocks_of([storage]), work, block.size_bytes)

    def holding(
        self, storages: Iterable[torch.UntypedStorage]
    ) -> contextlib.AbstractContextManager[None]:
        return self._launcher.holding(_SUBJECT, self._blocks_of(storages))

    def run(
        self,
        kernel: Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state: torch.Tensor | None = None,
    ) -> Any:
        self._vtensors.catch_up()
        operator = Operator(self.gpu, kernel, args, kwargs)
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

    __slots__ = ("_ground",)

    def __init__(
        self,
        ground: GpuGround,
        kernel: Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value],
        order: int,
    ) -> None:
        self._ground = ground
        super().__init__(kernel, args, kwargs, values, order, ground.gpu.device.type)

    def _repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any], run: Handler) -> Any:
        if self.draw and self._kernel.generator is None:
            return self._ground.run(self._kernel, args, kwargs, self.draw.state)
        return super()._repeat(args, kwargs, run)

    def _copy(self, tensor: torch.Tensor) -> SmallCopy:
        """Of its whole storage, which keeps its alignment."""
        ground, storage = self._ground, tensor.untyped_storage()
        if not ground.gpu.owns(storage):
            return super()._copy(tensor)
        copy, offset = ground.duplicate(storage), int(tensor.storage_offset())
        if self._kernel.name in UNMARKED_WRITES or any(w for _, w in self._kernel.positional):
            return lambda: (ground.duplicate(copy), offset)
        return lambda: (copy, offset)
