"""Lets a step run with no gate, while the GPU has ample room and nothing has ever left it.

A steady step takes all its memory from the allocator's cache. At the first miss, the core turns the
gate on again. So only the call of torch that is running then has no room made for it.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Iterator

from snugfit.memory.cpu.core import load_core
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.system.forks import at_fork
from snugfit.torch_internals import in_backward, interceptor

# The room for that call: this share of the cap, and so many times the most that an operator took.
_SPARE_SHARE, _SPARE_OPERATORS = 1 / 4, 2


class _Alarm(enum.IntEnum):
    OFF = 0
    ARMED = 1
    RUNG = 2  # whenever there is a gate, and it is awake


class Dozer:
    """Callers hold the gate's lock."""

    def __init__(self, vtensors: VTensors, launcher: Launcher) -> None:
        self.is_allowed = True  # until the gate meets code that it has to watch at all times
        self._vtensors, self._launcher, self._core = vtensors, launcher, load_core()
        self._thread: int | None = None  # of the step that dozes, or did
        self._refusals = 0  # before that step
        self._has_alarm = self._has_missed_tensors = False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        self._has_alarm = self._vtensors.gpu.device.type == "cuda" and _hook_alarm()
        try:
            self._core.set_cuda_alarm(_Alarm.RUNG if self._has_alarm else _Alarm.OFF)
            yield
        finally:
            self._core.set_cuda_alarm(_Alarm.OFF)

    def begin_step(self) -> None:
        gpu, budget, ledger = self._vtensors.gpu, self._vtensors.budget, self._vtensors.ledger
        can_wake = self._has_alarm and threading.current_thread() is threading.main_thread()
        if not (self.is_allowed and can_wake) or len(ledger.resident) < len(ledger.blocks):
            return
        reserved_bytes, largest_bytes = gpu.usage().reserved_bytes, self._launcher.largest_bytes

        def short_bytes() -> float:
            spare_bytes = max(_SPARE_SHARE * budget.cap_bytes, _SPARE_OPERATORS * largest_bytes)
            return reserved_bytes + spare_bytes - budget.cap_bytes

        while short_bytes() > 0:
            if not budget.widen(int(short_bytes())):
                return
        self._thread, self._refusals = threading.get_ident(), self._unseen_refusals()
        self._has_missed_tensors, interceptor().is_dozing = True, self._is_dozing
        self._core.set_cuda_alarm(_Alarm.ARMED)
        interceptor().follow_gate()

    def end_step(self, *, has_finished: bool) -> None:
        if self._thread is not None:
            self._wake()
            self._thread, interceptor().is_dozing = None, bool
            if has_finished and self._unseen_refusals() > self._refusals:
                self._launcher.give_up_exactness("An operator")

    def prepare_to_move(self) -> bool:
        """False on another thread while a step dozes, since that may be using any tensor."""
        if self._thread is not None and self._has_missed_tensors:
            if not (threading.get_ident() == self._thread or in_backward()):
                return False
            self._wake()
        if self._has_missed_tensors:
            self._has_missed_tensors = False
            self._vtensors.gpu.drain()  # the step may have used other streams
            self._launcher.find_tensors()
        return True

    def _unseen_refusals(self) -> int:
        """Out of memory, cuDNN silently takes another algorithm."""
        return self._vtensors.gpu.usage().failures - self._launcher.retries

    def _is_dozing(self) -> bool:
        return threading.get_ident() == self._thread and self._core.cuda_alarm() == _Alarm.ARMED

    def _wake(self) -> None:
        self._core.set_cuda_alarm(_Alarm.RUNG)
        interceptor().follow_gate()


@functools.cache
def _hook_alarm() -> bool:
    core = load_core()
    at_fork(after_in_child=lambda: core.set_cuda_alarm(_Alarm.OFF))
    return bool(core.hook_cuda_alarm(interceptor().key_number))
