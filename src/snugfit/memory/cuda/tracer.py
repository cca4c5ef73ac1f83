"""The gate that every access to the GPU's tensors passes. It reports a step's to the executor."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from snugfit.memory.cuda.blocks import Block
from snugfit.memory.cuda.grouping import in_groups
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.operators import Operator, OperatorProfile, storages_of
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.executor import Executor
from snugfit.memory.recompute.calls import Value
from snugfit.memory.recompute.following import Run, follow
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.torch_internals import (
    OperatorInfo,
    has_dispatch_modes,
    in_backward,
    in_transform,
    interceptor,
    is_ordinary,
    storage_bytes,
    storages_in,
    takes_lists,
)
from snugfit.trace.recording import Event

_GROUP_SHARE = 1 / 16  # of the budget, for one group of a model's tensors
_SMALL_BYTES = 4096  # of a CPU tensor that a replay may keep a copy of


class Tracer:
    """A `Gate`. Threads take turns under `lock`, which a kernel holds only while it is queued."""

    def __init__(self, vtensors: VTensors, launcher: Launcher, tape: Tape) -> None:
        self.lock = threading.RLock()
        self.device_type = vtensors.gpu.device.type
        self.profiles: list[OperatorProfile] = []  # of the step's layers
        self._vtensors, self._gpu, self._ledger = vtensors, vtensors.gpu, vtensors.ledger
        self._launcher, self._tape, self._interceptor = launcher, tape, interceptor()
        self._group_bytes = int(_GROUP_SHARE * vtensors.budget.total_bytes)
        self._foreign_threads: list[int] = []  # those inside another library's operator
        self._executor: Executor | None = None
        self._pending: Event | None = None
        self.report_to(None, None)

    def report_to(
        self, executor: Executor | None, saved: SavedTensors | None, max_operators: int = 0
    ) -> None:
        """With no saved, nothing is recorded for a replay."""
        try:
            self._advance()
        finally:
            self._executor, self._saved, self._max_operators = executor, saved, max_operators
            self._thread, self._total_bytes = threading.get_ident(), 0
            self._launcher.is_timing = self._ledger.is_recording = bool(executor)
            if executor:
                self.profiles = []

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = Operator(self._gpu, info, args, kwargs)
        if not operator.is_on(self._gpu):
            return self._interceptor.pass_on(info, args, kwargs)
        with self.lock:
            if not takes_lists(info):
                return self._run(operator)
            groups = in_groups(info, args, kwargs, self._group_bytes)
            results = [self._run(Operator(self._gpu, info, group, kwargs)) for group in groups]
            return None if results[0] is None else [item for items in results for item in items]

    def run_foreign(self, run: Callable[[], Any], arguments: list[Any]) -> Any:
        with self._interceptor.paused():
            self.leave_alone(storages_in(arguments))
        self._foreign_threads.append(thread := threading.get_ident())
        try:
            return run()
        finally:
            self._foreign_threads.remove(thread)

    def run_view(self, tensor: torch.Tensor, run: Callable[[bool], Any], is_sound: bool) -> Any:
        with self.lock:
            blocks = list(filter(None, map(self._ledger.find, storages_of(tensor))))
            if all(block.is_present for block in blocks):
                return run(True)
            if is_sound and is_ordinary(tensor, self.device_type):
                return run(False)
            return self.reach("A view", blocks, lambda: run(True))

    def reach(
        self,
        subject: str,
        blocks: Sequence[Block],
        work: Callable[[], Any],
        written: Sequence[Block] = (),
    ) -> Any:
        """Runs work that is no operator, with these blocks on the GPU."""

        def attempt() -> Any:
            for block in written:
                self._vtensors.note_write(block)
            return work()

        with self.lock, self._interceptor.paused():
            self._vtensors.catch_up()
            self._clear_ways(blocks, [block in written for block in blocks])
            return self._launcher.run(subject, blocks, attempt)

    def export(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Some of torch's own kernels are Python. They need addresses only while they run."""
        with self.lock:
            if self._launcher.is_in_kernel:
                storages = [s for s in storages if (b := self._ledger.find(s)) and not b.pins]
            self.leave_alone(storages)

    def leave_alone(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """For good, since they may be reached at any time, on any stream, without the gate."""
        with self.lock:
            for storage in filter(self._gpu.owns, storages):
                if block := self._ledger.find(storage):
                    self.reach("A tensor for code outside torch", [block], lambda: None, [block])
                    if block.has_moved:
                        self._gpu.mark(self._gpu.compute).synchronize()
                    self._vtensors.forget(block)
                    self._vtensors.budget.other_bytes += block.size_bytes
                self._ledger.leave_alone(storage)

    def _run(self, operator: Operator) -> Any:
        gpu, launcher, thread = self._gpu, self._launcher, threading.get_ident()
        self._vtensors.catch_up()
        if unmarked := operator.secretly_written():  # a copy of one would go stale
            self.leave_alone(storages_in(unmarked))
        if thread in self._foreign_threads or in_transform() or gpu.current_stream() != gpu.compute:
            self.leave_alone(operator.storages)
            result = launcher.launch(operator, [None] * len(operator.storages)).result
            self.leave_alone(storages_in(result))
            return result
        if self._executor and (thread == self._thread or in_backward()):
            return self._trace(operator, self._executor)
        blocks = launcher.blocks_of(operator.storages)
        self._clear_ways(blocks, operator.written)
        return launcher.launch(operator, blocks).result

    def _trace(self, operator: Operator, executor: Executor) -> Any:
        info, args, saved, is_wanted = operator.info, operator.args, self._saved, False
        self._advance()
        layer = len(executor.events)
        if saved:
            saved.look(layer)
            is_wanted = executor.prepare(info.name, saved.saved_only_from)
            if in_backward() and not torch.is_grad_enabled():
                saved = None  # nothing that it makes is saved

        blocks = self._launcher.blocks_of(operator.storages)
        numbers = [block.number if block else 0 for block in blocks]
        overwritten = self._clear_ways(blocks, operator.written)
        replayable, call = bool(saved) and self._can_replay(operator, numbers), None
        if replayable and is_wanted:
            operands = zip(operator.tensors, numbers, operator.written, strict=True)
            call = self._tape.begin_call(info, args, operator.kwargs, operands, overwritten)
        result, created, profile, draw = self._launcher.launch(operator, blocks)
        if call:
            call.draw = draw

        run = Run(result, numbers + created, {n: n for n in created}, replayable, call)
        results = follow(info, args, run, layer, saved, self._tape) if saved else ()
        self._total_bytes += sum(block.size_bytes for block in blocks if block)
        workspace_bytes, total_bytes = profile.workspace_bytes, self._total_bytes
        self._pending = Event(
            info.name, run.blocks, operator.written, workspace_bytes, 0, total_bytes, results
        )._replace(with_grad=torch.is_grad_enabled(), in_backward=in_backward())
        self.profiles.append(profile)
        self._ledger.layers = layer + 1
        if layer + 1 == self._max_operators:
            self.report_to(None, None)
        return result

    def _advance(self) -> None:
        """A layer's moves wait for the next operator, by when its dead operands have been freed."""
        event, self._pending = self._pending, None
        if event and self._executor:
            self._executor.advance(event)

    def _clear_ways(
        self, blocks: Sequence[Block | None], written: Sequence[int]
    ) -> dict[int, Value]:
        """Returns the values that are about to be overwritten."""
        overwritten = {}
        for block, is_written in zip(blocks, written, strict=True):
            if block and (block.is_dropped or (is_written and block.is_read_only)):
                with self._gpu.on(self._gpu.compute):
                    value = self._tape.clear_way(block.number, to_write=bool(is_written))
                if value:
                    overwritten[block.number] = value
        return overwritten

    def _can_replay(self, operator: Operator, numbers: list[int]) -> bool:
        info, device_type = operator.info, self.device_type
        if not info.is_recomputable("cuda") or info.is_autocast(device_type):
            return False
        if operator.chooses_by_room and torch.backends.cudnn.benchmark:
            return False  # autograd's thread would hold its own contest of algorithms
        for number, storage in zip(numbers, operator.storages, strict=True):
            if not number and storage_bytes(storage) >= self._ledger.smallest_bytes:
                return False
        arguments = (*operator.args, *operator.kwargs.values())
        return not has_dispatch_modes() and all(
            is_ordinary(item, device_type) or (is_ordinary(item) and item.nbytes <= _SMALL_BYTES)
            for argument in arguments
            for item in (argument if type(argument) is list else (argument,))
            if isinstance(item, torch.Tensor)
        )
