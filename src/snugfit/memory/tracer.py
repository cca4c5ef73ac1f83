"""Runs each intercepted operator with its operands resident, and reports it to the executor."""

import threading
from time import perf_counter
from typing import Any, NamedTuple

import torch

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.collectives import Collectives
from snugfit.memory.cpu.core import Core, ProtectedError
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, Pinner, cause_of
from snugfit.memory.cpu.zero_pages import release_zero_pages, run_zeroed
from snugfit.memory.executor import Executor
from snugfit.memory.operands import are_ordinary, describe, find_operands, tensors_in
from snugfit.memory.recompute import masks
from snugfit.memory.recompute.calls import Value
from snugfit.memory.recompute.following import Run, follow
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.rules import has_rule
from snugfit.memory.tiling.tiler import Tiler
from snugfit.memory.wear.throttle import Throttle
from snugfit.ops.table import Zeros
from snugfit.torch_internals import (
    OperatorInfo,
    has_dispatch_modes,
    in_backward,
    storage_address,
)
from snugfit.trace.recording import Event


class _Operator:
    """One intercepted call, and its operands as `find_operands` gives them."""

    __slots__ = ("args", "extents", "info", "kwargs", "operand_bytes", "tensors", "written")

    def __init__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.tensors, self.extents = find_operands(info, args, kwargs)
        self.operand_bytes, self.written = sum(self.extents[1::3]), self.extents[2::3]

    def __str__(self) -> str:
        return describe(self.info, self.args, self.tensors)


class _Measured(NamedTuple):
    run: Run
    workspace_bytes: int
    stall_seconds: float
    tiled: bool = False


class Tracer:
    """Serves the pinner's thread. Operators on any other run as they are, gated by the core."""

    def __init__(
        self,
        core: Core,
        budget: Budget,
        adopter: Adopter,
        pinner: Pinner,
        tiler: Tiler,
        tape: Tape,
        collectives: Collectives,
    ) -> None:
        self._core, self._budget, self._adopter = core, budget, adopter
        self._pinner, self._tiler, self._tape = pinner, tiler, tape
        self._collectives = collectives
        self.throttle: Throttle | None = None
        self.report_to(None, None)

    def report_to(
        self, executor: Executor | None, saved: SavedTensors | None, max_operators: int = 0
    ) -> None:
        """With no saved, nothing is recorded for a replay."""
        self._executor, self._saved, self._max_operators = executor, saved, max_operators
        self._clock = perf_counter()
        self._total_bytes = 0

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._pinner.thread:
            return info.run(*args, **kwargs)
        if self._collectives.under_way:
            self._collectives.release_finished()
        if self.throttle and self.throttle.is_holding:
            started = perf_counter()
            self.throttle.hold()
            self._clock += perf_counter() - started
        operator = _Operator(info, args, kwargs)
        try:
            return self._trace(operator)
        except OUT_OF_MEMORY as error:
            failure = cause_of(error)
        raise self._budget.explain(failure, str(operator), " or use a smaller batch")

    def _trace(self, operator: _Operator) -> Any:
        info = operator.info
        executor, saved, is_wanted = self._executor, self._saved, False
        with_grad, is_backward = torch.is_grad_enabled(), in_backward()
        if executor and saved:
            saved.look(len(executor.events))
            started = perf_counter()
            is_wanted = executor.prepare(info.name, saved.saved_only_from)
            self._clock += perf_counter() - started  # replays are not this operator's time
            if not with_grad and (is_backward or saved.is_graph_spent):
                saved.is_graph_spent = True
                saved = None  # nothing that it makes is saved

        args, whole = operator.args, None
        if not self._tiler.known_need(info, args):
            whole = self._run_whole(operator, bool(saved), is_wanted)
        run, workspace_bytes, stall_seconds, is_tiled = whole or self._run_tiled(operator)
        if executor:
            layer = len(executor.events)
            results = follow(info, args, run, layer, saved, self._tape) if saved else ()
            self._total_bytes += operator.operand_bytes
            started, self._clock = self._clock, perf_counter()
            executor.advance(
                Event(
                    info.name,
                    tuple(run.blocks),
                    tuple(operator.written),
                    workspace_bytes,
                    max(self._clock - started - stall_seconds, 0.0),
                    self._total_bytes,
                    results,
                    is_tiled,
                    has_rule(info),
                    masks.unpacking_seconds(info, run.result) if results else None,
                    with_grad,
                    is_backward,
                )
            )
            if layer + 1 == self._max_operators:
                self.report_to(None, None)
                self._core.end_step()
        return run.result

    def _run_whole(
        self, operator: _Operator, may_replay: bool, is_wanted: bool
    ) -> _Measured | None:
        """None if it has been refused, and tiles may fit. `is_wanted` puts it on the tape."""
        info, args, kwargs = operator.info, operator.args, operator.kwargs
        headroom, operand_bytes = self._pinner.headroom, operator.operand_bytes
        call, is_refused = None, False
        try:
            headroom_bytes = headroom.predict(info, operand_bytes)
            blocks, overwritten = self._pin(operator.tensors, operator.extents, headroom_bytes)
            replayable = may_replay and self._can_replay(operator, blocks)
            if replayable and is_wanted:
                operands = zip(operator.tensors, blocks, operator.written, strict=True)
                call = self._tape.begin_call(info, args, kwargs, operands, overwritten)
            if call:
                result = call.run_first(args, kwargs)
            elif info.row.zeros is Zeros.WORKSPACE:
                result = run_zeroed(self._core, info, args, kwargs)
            else:
                result = info.run(*args, **kwargs)
        except OUT_OF_MEMORY as error:
            is_refused = bool(self._tiler.takes_on(info, args, kwargs, cause_of(error)))
            if not is_refused:
                raise
            return None
        finally:
            outcome = self._core.end_operator(not is_refused)

        created, workspace_bytes, hidden_bytes, exported, stall_seconds = outcome
        headroom.learn(info.name, operand_bytes, hidden_bytes)
        workspace_bytes += headroom.predict(info, operand_bytes)
        if info.row.zeros:
            workspace_bytes += release_zero_pages(
                self._core, info, result, self._budget.limit_bytes
            )
        blocks += created.values()
        run = Run(result, blocks, created, replayable and not exported, call)
        return _Measured(run, workspace_bytes, stall_seconds)

    def _pin(
        self, tensors: list[torch.Tensor], extents: list[int], headroom_bytes: int
    ) -> tuple[list[int], dict[int, Value]]:
        """Returns the operands' blocks, and the values that the operator is about to overwrite."""
        overwritten: dict[int, Value] = {}
        while True:
            try:
                return self._pinner.pin(tensors, extents, headroom_bytes), overwritten
            except ProtectedError as is_blocked:
                blocks = is_blocked.blocks
            started = perf_counter()
            for block, is_written in zip(blocks, extents[2::3], strict=True):
                if block and (value := self._tape.clear_way(block, to_write=bool(is_written))):
                    overwritten[block] = value
            self._clock += perf_counter() - started

    def _run_tiled(self, operator: _Operator) -> _Measured:
        info, tensors, extents = operator.info, operator.tensors, operator.extents
        # Pinning one byte of each operand clears its fences, and names its block.
        self._adopter.adopt(tensors)
        middles = list(extents)
        middles[::3] = [
            at + size // 2 for at, size in zip(extents[::3], extents[1::3], strict=True)
        ]
        middles[1::3] = [min(size, 1) for size in extents[1::3]]
        stalled_seconds = self._pinner.stall_seconds
        try:
            try:
                blocks, _ = self._pin(tensors, middles, 0)
            finally:
                self._core.end_operator(False)
            result = self._tiler.run_below_autograd(info, operator.args, operator.kwargs)
            storages = [tensor.untyped_storage() for tensor in tensors_in(result)]
            addresses = [storage_address(storage) for storage in storages]
            found = self._core.begin_operator([n for at in addresses for n in (at, 1, 0)], 0)
        finally:
            self._core.end_operator(True)
        created = {at: b for at, b in zip(addresses, found, strict=True) if b and b not in blocks}
        # The planner is told what the whole operator would take, to know the room for that.
        workspace_bytes = int(
            self._pinner.workspace_shares.get(info.name, 0) * operator.operand_bytes
        )
        stall_seconds = self._pinner.stall_seconds - stalled_seconds
        blocks += created.values()
        return _Measured(Run(result, blocks, created), workspace_bytes, stall_seconds, tiled=True)

    def _can_replay(self, operator: _Operator, blocks: list[int]) -> bool:
        info = operator.info
        if not info.is_recomputable("cpu") or has_dispatch_modes() or info.is_autocast("cpu"):
            return False
        smallest_bytes = self._adopter.smallest_bytes
        for block, size_bytes in zip(blocks, operator.extents[1::3], strict=True):
            if not block and size_bytes >= smallest_bytes:  # it can be neither sealed nor copied
                return False
        return are_ordinary((*operator.args, *operator.kwargs.values()))
