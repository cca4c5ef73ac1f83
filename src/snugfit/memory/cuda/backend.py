"""The `Backend` of a CUDA device. Every access passes the gate, so a protection is only a flag."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from snugfit.memory.backend import Launch, Taping
from snugfit.memory.cuda.blocks import Block
from snugfit.memory.cuda.ground import GpuGround
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.operators import Operator, OperatorProfile
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.operands import tensors_in
from snugfit.memory.recompute.calls import Call, Edges, SmallCopy, Value, bytes_of
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.deferring import ChainLauncher
from snugfit.plan.records import Defer, RunTiled
from snugfit.torch_internals import (
    Handler,
    OperatorInfo,
    bare_kernels,
    has_dispatch_modes,
    is_ordinary,
    storage_bytes,
)
from snugfit.trace.recording import Event, Recording

_SUBJECT = "Recomputing a tensor"
_SMALL_BYTES = 4096  # of a CPU tensor that a call may keep a copy of


class CudaBackend:
    """A block's key is its number. Callers hold the gate's lock."""

    def __init__(self, vtensors: VTensors, launcher: Launcher) -> None:
        self.gpu = vtensors.gpu
        self.device_type = self.gpu.device.type
        self.current: Operator | None = None  # the one that the gate has handed to the step loop
        self.record = functools.partial(_GpuCall, self)
        self.split, self.merge = vtensors.split, vtensors.merge
        self.avoid_writes = vtensors.avoid_writes
        self.tape = Tape(self)
        self._vtensors, self._ledger, self._launcher = vtensors, vtensors.ledger, launcher
        self._profiles: list[OperatorProfile] = []  # of the trace's operators
        self.ground = GpuGround(self, vtensors, launcher)
        self.chains = ChainLauncher(self.ground, self.tape, self.key)

    def launch(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], taping: Taping
    ) -> Launch:
        assert self.current
        return self.launch_operator(self.current, taping)

    def launch_in_chain(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        taping: Taping,
        link: Defer | RunTiled,
    ) -> Launch:
        launch = self.chains.launch(info, args, kwargs, taping, link)
        return launch or self.launch(info, args, kwargs, taping)

    def run_plain(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], has_blocks: bool
    ) -> Any:
        """With no page faults to fall back on, every operator is launched."""
        return self.launch(info, args, kwargs, Taping.NO).result

    def launch_operator(self, operator: Operator, taping: Taping) -> Launch:
        blocks = self._launcher.blocks_of(operator.storages)
        numbers = [block.number if block else 0 for block in blocks]
        overwritten = self.clear_ways(blocks, operator.written)
        is_recomputable, call = bool(taping) and self._can_record(operator, numbers), None
        if is_recomputable and taping > Taping.ASK:
            operands = zip(operator.tensors, numbers, operator.written, strict=True)
            parts = operator.info, operator.args, operator.kwargs
            call = self.tape.begin_call(*parts, operands, overwritten, taping)
        profile = OperatorProfile(0, seconds=0.0)  # if it raises
        try:
            result, created, profile, draw = self._launcher.launch(operator, blocks)
        finally:
            if self._ledger.is_recording and operator is self.current:
                self._profiles.append(profile)
                self._ledger.operators += 1
        if call:
            call.draw = draw
        return Launch(
            result,
            operator.tensors,
            operator.written,
            numbers + created,
            {number: number for number in created},
            profile.workspace_bytes,
            is_recomputable=is_recomputable,
            call=call,
        )

    def clear_ways(
        self, blocks: Sequence[Block | None], written: Sequence[int]
    ) -> dict[int, Value]:
        """Lifts protections. Returns the values that are about to be overwritten."""
        overwritten = {}
        for block, is_written in zip(blocks, written, strict=True):
            if block and (block.is_dropped or (is_written and block.is_read_only)):
                with self.gpu.on(self.gpu.compute):
                    value = self.tape.clear_way(block.number, to_write=bool(is_written))
                if value:
                    overwritten[block.number] = value
        return overwritten

    def assume_resident(self, since_evictions: int | None) -> None:
        """It would change nothing."""

    def stand_down(self) -> bool:
        return False

    def evictions(self) -> int:
        return self._vtensors.evicted_bytes

    def live_bytes(self) -> int:
        return sum(block.size_bytes for block in self._ledger.blocks.values())

    def begin_trace(self) -> None:
        self._ledger.begin_trace()
        self._launcher.is_timing, self._profiles = True, []

    def end_trace(self, events: Sequence[Event], saved_only_from: Mapping[int, int]) -> Recording:
        """The host only queues kernels, so their times are the device's own."""
        self._launcher.is_timing = False
        if events:
            self._vtensors.catch_up()
            self._launcher.profiles.read_timings()
        timed = [
            event._replace(seconds=profile.seconds, kernel_seconds=profile.seconds)
            for event, profile in zip(events, self._profiles, strict=False)
        ]
        return Recording(timed, self._ledger.end_trace(), saved_only_from)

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

    def _can_record(self, operator: Operator, numbers: list[int]) -> bool:
        info, device_type = operator.info, self.device_type
        if not info.is_recomputable("cuda") or info.is_autocast(device_type):
            return False
        if operator.chooses_by_room and torch.backends.cudnn.benchmark:
            return False  # autograd's thread would time cuDNN's algorithms again, and may differ
        for number, storage in zip(numbers, operator.storages, strict=True):
            if not number and storage_bytes(storage) >= self._ledger.smallest_bytes:
                return False
        return not has_dispatch_modes() and all(
            is_ordinary(item, device_type) or (is_ordinary(item) and item.nbytes <= _SMALL_BYTES)
            for argument in (*operator.args, *operator.kwargs.values())
            for item in tensors_in(argument)
        )

    def _blocks_of(self, storages: Iterable[torch.UntypedStorage]) -> list[Block]:
        return list(filter(None, self._launcher.blocks_of(storages)))


class _GpuCall(Call):
    """A GPU's fused dropout and attention take no generator. To recompute them the device's is set
    back, while every other thread's access to it waits."""

    __slots__ = ("_backend",)

    def __init__(
        self,
        backend: CudaBackend,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value | None],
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
