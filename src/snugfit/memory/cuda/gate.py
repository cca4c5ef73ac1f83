"""The gate that every access to the GPU's tensors passes. It hands a step's to the step loop."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from snugfit.memory.backend import Taping
from snugfit.memory.cuda.backend import CudaBackend
from snugfit.memory.cuda.blocks import Block
from snugfit.memory.cuda.dozing import Dozer
from snugfit.memory.cuda.grouping import in_groups
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.operators import Operator, storages_of
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.step_loop import StepLoop
from snugfit.system.forks import at_fork
from snugfit.torch_internals import (
    OperatorInfo,
    in_backward,
    in_transform,
    interceptor,
    is_ordinary,
    resumed,
    storages_in,
    takes_lists,
    without_memory,
)

_GROUP_SHARE = 1 / 16  # of the budget, for one group of a model's tensors


class Gate:
    """Threads take turns under `lock`, which a kernel holds only while it is queued."""

    def __init__(
        self,
        vtensors: VTensors,
        launcher: Launcher,
        backend: CudaBackend,
        loop: StepLoop,
        dozer: Dozer,
    ) -> None:
        self.lock = threading.RLock()
        self.device_type = backend.device_type
        self._step_thread: int | None = None  # of the last step
        self._is_looping = False  # the step loop is to see its operators
        self._vtensors, self._gpu, self._ledger = vtensors, vtensors.gpu, vtensors.ledger
        self._launcher, self._backend, self._loop, self._dozer = launcher, backend, loop, dozer
        self._interceptor = interceptor()
        self._group_bytes = int(_GROUP_SHARE * vtensors.budget.total_bytes)
        self._foreign_threads: list[int] = []  # those inside another library's operator
        _gates.add(self)

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = Operator(self._gpu, info, args, kwargs)
        if not operator.is_on(self._gpu):
            return self._interceptor.pass_on(info, args, kwargs)
        if info.writes and (facades := operator.written_facades()):
            with resumed():
                for facade in facades:
                    facade.take_memory()
            operator = Operator(self._gpu, info, args, kwargs)
        with self.lock:
            if info.name == "empty" and (promised := self._promise(operator)) is not None:
                return promised
            if not takes_lists(info) or operator.operand_bytes <= self._group_bytes:
                return self._run(operator)
            groups = in_groups(info, args, kwargs, self._group_bytes)
            results = [self._run(Operator(self._gpu, info, group, kwargs)) for group in groups]
            return None if results[0] is None else [item for items in results for item in items]

    def begin_step(self, *, is_ample: bool) -> None:
        self._step_thread, self._is_looping = threading.get_ident(), not is_ample
        if is_ample:
            self._dozer.begin_step()

    def end_step(self, *, has_finished: bool) -> None:
        self._is_looping = False
        self._dozer.end_step(has_finished=has_finished)

    def run_foreign(self, run: Callable[[], Any], arguments: list[Any]) -> Any:
        with self._interceptor.paused():
            if storages := list(filter(self._gpu.owns, storages_in(arguments))):
                self._dozer.is_allowed = False
                self.leave_alone(storages)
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
            self._backend.clear_ways(blocks, [block in written for block in blocks])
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

    def _promise(self, operator: Operator) -> torch.Tensor | None:
        """An empty tensor that is too large fails only if it is used. transformers makes one of a
        whole model's size, just to warm the allocator up."""
        if operator.info.writes:
            return None
        (shape,), kwargs = operator.args, operator.kwargs
        size_bytes = math.prod(shape) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if not self._vtensors.budget.max_tensor_bytes < size_bytes < self._gpu.total_bytes:
            return None
        like = operator.info.run(shape, **kwargs | {"device": torch.device("meta")})
        tensor = without_memory(like, self._gpu.device)
        self._ledger.add_absent(tensor.untyped_storage(), size_bytes)
        return tensor

    def _run(self, operator: Operator) -> Any:
        gpu, launcher, thread = self._gpu, self._launcher, threading.get_ident()
        self._vtensors.catch_up()
        if operator.info.row.hidden_writes:  # a copy of such an argument would go stale
            self.leave_alone(storages_in(operator.secretly_written()))
        if thread in self._foreign_threads or in_transform() or not gpu.is_current(gpu.compute):
            self._dozer.is_allowed = False
            self.leave_alone(operator.storages)
            result = launcher.launch(operator, [None] * len(operator.storages)).result
            self.leave_alone(storages_in(result))
            return result
        is_own_thread = thread == self._step_thread or in_backward()
        self._dozer.is_allowed &= is_own_thread or not self._step_thread
        if not (is_own_thread and self._is_looping and self._loop.run):
            return self._backend.launch_operator(operator, Taping.NO).result
        try:
            self._backend.current = operator
            return self._loop.run(operator.info, operator.args, operator.kwargs)
        finally:
            self._backend.current = None


def _renew_locks() -> None:
    """A thread that the child lacks may have held one."""
    for gate in _gates:
        gate.lock = threading.RLock()


_gates: weakref.WeakSet[Gate] = weakref.WeakSet()
at_fork(after_in_child=_renew_locks)
