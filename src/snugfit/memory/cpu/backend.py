"""The `Backend` of CPU tensors, over the native core. What does not fit runs in tiles.

Kernels are timed by the thread's processor time, which leaves out waits and other programs.
"""

import contextlib
import ctypes
import errno
import threading
from collections.abc import Mapping, Sequence
from time import thread_time
from typing import Any

import torch

from snugfit.memory.backend import Launch, Taping
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core, CoreOutOfMemory, ProtectedError
from snugfit.memory.cpu.ground import CpuGround
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, Pinner, cause_of
from snugfit.memory.cpu.zero_pages import release_zero_pages, run_zeroed
from snugfit.memory.operands import are_ordinary, find_operands, tensors_in
from snugfit.memory.recompute.calls import Call, Edges, Value, aligned_storage, bytes_of
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.deferring import ChainLauncher
from snugfit.memory.tiling.tiler import Tiler
from snugfit.ops.table import Zeros
from snugfit.plan.records import Defer, RunTiled
from snugfit.torch_internals import (
    OperatorInfo,
    has_dispatch_modes,
    interceptor,
    is_ordinary,
    storage_address,
    tensor_address,
)
from snugfit.trace.recording import Event, Recording

# A larger share of the budget is copied a part at a time, since there may be no room for two.
_WHOLE_COPY_SHARE = 1 / 32


class CpuBackend:
    device_type = "cpu"

    def __init__(self, core: Core, adopter: Adopter, limit_bytes: int, page_bytes: int) -> None:
        self.pinner = Pinner(core, adopter)
        self.tiler = Tiler(core, self.pinner, limit_bytes)
        self.record, self.run = Call, self.tiler.run
        self.split, self.merge, self.avoid_writes = core.split, core.merge, core.avoid_writes
        self.protect, self.unprotect, self.drop = core.protect, core.unprotect, core.drop
        self.begin_trace = core.begin_trace
        self.tape = Tape(self)
        self.chains = ChainLauncher(CpuGround(core, adopter, self.tiler), self.tape, tensor_address)
        self._core, self._adopter = core, adopter
        self._limit_bytes, self._page_bytes = limit_bytes, page_bytes
        self._evictions = core.evictions
        self._resident_since: int | None = None
        self.is_in_optimizer = False

    def launch(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], taping: Taping
    ) -> Launch:
        tensors, extents = find_operands(info, args, kwargs)
        if not self.tiler.known_need(info, args):
            try:
                return self._launch_whole(info, args, kwargs, tensors, extents, taping)
            except OUT_OF_MEMORY as error:
                if not self.tiler.takes_on(info, args, kwargs, cause_of(error)):
                    raise
        return self._launch_tiled(info, args, kwargs, tensors, extents)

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
        """An operand that is away or protected after all is served by page faults."""
        try:
            if not has_blocks or (
                self._evictions.value == self._resident_since
                and not (info.row.zeros or (info.writes and self.tape.is_protecting))
            ):
                return info.run(*args, **kwargs)
            if not (info.row.workspace or info.row.zeros or self.tiler.known_need(info, args)):
                try:  # there is nothing to predict or to measure
                    self._pin(*find_operands(info, args, kwargs), 0)
                    return info.run(*args, **kwargs)
                finally:
                    self._core.unpin()
        except OUT_OF_MEMORY as error:
            if not self.tiler.takes_on(info, args, kwargs, cause_of(error)):
                raise
        return self.launch(info, args, kwargs, Taping.NO).result

    def assume_resident(self, since_evictions: int | None) -> None:
        self._resident_since = since_evictions

    def stand_down(self) -> bool:
        """Only for an optimizer's step. What a program does after that may need tiles."""
        is_resident = self._evictions.value == self._resident_since
        if is_safe := self.is_in_optimizer and is_resident and self.tape.release():
            self.sleep()
        return is_safe

    def sleep(self) -> None:
        """Turns interception off. The core turns it on again if memory runs short."""
        interceptor().turn(False)
        self._core.set_alarm(self._on_shortage)

    def wake(self) -> None:
        self._core.set_alarm(None)
        interceptor().turn(True)

    def evictions(self) -> int:
        return self._evictions.value

    def live_bytes(self) -> int:
        return int(self._core.counters().live_bytes)

    def end_trace(self, events: Sequence[Event], saved_only_from: Mapping[int, int]) -> Recording:
        return Recording(events, self._core.end_trace(), saved_only_from)

    def key(self, tensor: torch.Tensor) -> int:
        return storage_address(tensor.untyped_storage()) if is_ordinary(tensor) else 0

    def own_references(self, block: int) -> int:
        return 0

    def edges(self, storage: torch.UntypedStorage) -> Edges | None:
        """Where it is managed in place, these are its bytes outside whole pages."""
        start = storage_address(storage)
        stop = start + storage.nbytes()
        head_bytes, tail_bytes = -start % self._page_bytes, stop % self._page_bytes
        if not (head_bytes or tail_bytes):
            return None
        return ctypes.string_at(start, head_bytes), ctypes.string_at(stop - tail_bytes, tail_bytes)

    def restore(self, block: int, storage: torch.UntypedStorage) -> None:
        try:
            self._core.restore(block, storage_address(storage))
        except CoreOutOfMemory as failure:
            if failure.errno != errno.EINVAL:
                raise
            copy = self.duplicate(storage)  # mappings ran short, so it was made in a slab
            self._core.restore(block, storage_address(copy))

    def holding(self, storages: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def duplicate(
        self, storage: torch.UntypedStorage, edges: Edges | None = None
    ) -> torch.UntypedStorage:
        size_bytes = storage.nbytes()
        is_large = size_bytes > _WHOLE_COPY_SHARE * self._limit_bytes
        allocate = self.tiler.unbacked_storage if is_large else None
        copy = aligned_storage(size_bytes, storage_address(storage), allocate)
        self.tiler.copy(bytes_of(copy), bytes_of(storage))
        if edges:
            (head, tail), address = edges, storage_address(copy)
            ctypes.memmove(address, head, len(head))
            ctypes.memmove(address + copy.nbytes() - len(tail), tail, len(tail))
        return copy

    def lay_out(self, tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        with self.tiler.unbacked_allocations():
            laid_out = tensor.new_empty_strided(tensor.shape, strides)
        self.tiler.copy(laid_out, tensor)
        return laid_out

    def _on_shortage(self) -> None:
        """Runs on the main thread, between two bytecodes."""
        if threading.get_ident() == self.pinner.thread:
            interceptor().turn(True)

    def _launch_whole(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        extents: list[int],
        taping: Taping,
    ) -> Launch:
        core, workspaces = self._core, self.pinner.workspaces
        operand_bytes, written = sum(extents[1::3]), extents[2::3]
        headroom_bytes = workspaces.predict(info, operand_bytes)
        call, is_counted = None, True
        try:
            blocks, overwritten = self._pin(tensors, extents, headroom_bytes)
            pinned_at = thread_time()
            is_recomputable = (
                bool(taping)
                and self._can_record(info, args, kwargs, blocks, extents)
                and not self._adopter.has_addressed(tensors)
            )
            if is_recomputable and taping > Taping.ASK:
                operands = zip(tensors, blocks, written, strict=True)
                call = self.tape.begin_call(info, args, kwargs, operands, overwritten, taping)
            if call:
                result = call.run_first(args, kwargs)
            elif info.row.zeros is Zeros.WORKSPACE:
                result = run_zeroed(core, info, args, kwargs)
            else:
                result = info.run(*args, **kwargs)
            seconds = thread_time() - pinned_at
        except OUT_OF_MEMORY:
            is_counted = False  # it may run again, in tiles
            raise
        finally:
            created, workspace_bytes, hidden_bytes, exported = core.end_operator(is_counted)
        if hidden_bytes or headroom_bytes:
            workspaces.learn(info.name, operand_bytes, hidden_bytes)
            workspace_bytes += workspaces.predict(info, operand_bytes)
        if info.row.zeros:
            workspace_bytes += release_zero_pages(core, info, result, self._limit_bytes)
        blocks += created.values()
        is_recomputable &= not exported
        return Launch(
            result,
            tensors,
            written,
            blocks,
            created,
            workspace_bytes,
            seconds,
            is_recomputable,
            call,
        )

    def _launch_tiled(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        extents: list[int],
    ) -> Launch:
        # Pinning one byte of each operand restores it if it is dropped, and names its block.
        self._adopter.adopt(tensors)
        addresses, sizes, written = extents[::3], extents[1::3], extents[2::3]
        middles = list(extents)
        middles[::3] = [at + size // 2 for at, size in zip(addresses, sizes, strict=True)]
        middles[1::3] = [min(size, 1) for size in sizes]
        try:
            blocks, _ = self._pin(tensors, middles, 0)
        finally:
            self._core.unpin()
        started = thread_time()
        try:
            result = self.tiler.run_below_autograd(info, args, kwargs)
            starts = [storage_address(tensor.untyped_storage()) for tensor in tensors_in(result)]
            starts += self.tiler.saved_addresses
            found = [self._core.block_at(at, 1) for at in starts]
        finally:
            self._core.end_operator(True)
        seconds = thread_time() - started
        created = {at: b for at, b in zip(starts, found, strict=True) if b and b not in blocks}
        # The planner is told what the whole operator would take, to know the room for that.
        workspace_bytes = int(self.pinner.workspace_shares.get(info.name, 0) * sum(sizes))
        blocks += created.values()
        return Launch(
            result, tensors, written, blocks, created, workspace_bytes, seconds, is_tiled=True
        )

    def _pin(
        self, tensors: list[torch.Tensor], extents: list[int], headroom_bytes: int
    ) -> tuple[list[int], dict[int, Value]]:
        """Returns the operands' blocks, and the values that the operator is about to overwrite."""
        overwritten: dict[int, Value] = {}
        while True:
            try:
                return self.pinner.pin(tensors, extents, headroom_bytes), overwritten
            except ProtectedError as error:
                blocks = error.blocks
            for block, is_written in zip(blocks, extents[2::3], strict=True):
                if block and (value := self.tape.clear_way(block, to_write=bool(is_written))):
                    overwritten[block] = value

    def _can_record(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        blocks: list[int],
        extents: list[int],
    ) -> bool:
        if not info.is_recomputable("cpu") or has_dispatch_modes() or info.is_autocast("cpu"):
            return False
        if 0 in blocks:
            smallest_bytes = self._adopter.smallest_bytes
            for block, size_bytes in zip(blocks, extents[1::3], strict=True):
                if not block and size_bytes >= smallest_bytes:  # neither protected nor copied
                    return False
        return are_ordinary((*args, *kwargs.values()))
