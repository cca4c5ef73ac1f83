"""Runs the first steps of an unmodified script, and forecasts its cost across budgets.

The process ends there without unwinding, since a script's `finally` and exit handlers may save.
"""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from snugfit.errors import SnugfitError
from snugfit.integrations.save_guard import SaveGuard
from snugfit.memory.forecaster import Forecast, Forecaster
from snugfit.plan.forecast import typical
from snugfit.plan.planner import Planner
from snugfit.runtime import Runtime
from snugfit.system.patching import wrapped
from snugfit.system.wear import ledger
from snugfit.trace.recording import Recording
from snugfit.trace.records import Trace

# After the first update, which makes the optimizer's state.
_TIMED_STEPS = 3

# A script whose steps cannot be recorded is given up after so many updates.
_MAX_UPDATES = 32


class Rehearsal:
    def __init__(
        self,
        runtime: Runtime,
        requested_bytes: int | None,
        show: Callable[[Forecast | SnugfitError], int],
    ) -> None:
        """Before the runtime is entered. `show` returns the exit status."""
        self._runtime, self._requested_bytes, self._show = runtime, requested_bytes, show
        self._traces: deque[Trace] = deque(maxlen=_TIMED_STEPS)  # of steps with an update
        self._has_optimizer = self._has_updated = self._is_warm = self._has_begun = False
        self._timed_steps = self._updates = 0
        self._process, self._concluding = os.getpid(), threading.Lock()
        self._guard = SaveGuard(lambda path: self._conclude(f"would have changed {path}"))
        runtime._tuning = dataclasses.replace(runtime._tuning, on_recording=self._after_step)

        self._patches = stack = contextlib.ExitStack()  # they stay until the process ends
        stack.enter_context(self._guard.installed())
        stack.enter_context(wrapped(Optimizer, "__init__", self._make_optimizer))
        for name in ("backward", "grad"):
            stack.enter_context(wrapped(torch.autograd, name, self._backward))
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            stack.enter_context(wrapped(module, "start_processes", self._refuse_processes))
        stack.enter_context(register_module_forward_pre_hook(self._before_module))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        atexit.register(self._guard.clean_up)

    def _make_optimizer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _refuse_processes(self, *_: object, **__: object) -> None:
        self._conclude("would have gone on in other processes")

    def _before_module(self, *_: object) -> None:
        if self._has_optimizer and torch.is_grad_enabled() and os.getpid() == self._process:
            self._begin()

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._has_optimizer:  # the script changes its weights by itself
            self._before_optimizer()
        self._begin()
        return original(*args, **kwargs)

    def _before_optimizer(self, *_: object) -> None:
        self._begin()
        self._has_updated, self._updates = True, self._updates + 1
        if self._updates > _MAX_UPDATES:
            self._conclude("has steps that snugfit cannot find, or that are too long to record")

    def _begin(self) -> None:
        if os.getpid() != self._process:  # a fork would train to the end, and save
            os._exit(1)
        if not self._has_begun:
            self._has_begun = True
            self._guard.arm()
            atexit.register(self._conclude, "ended")  # so before the script's own handlers

    def _after_step(self, recording: Recording) -> None:
        """With accumulation, the step that has the update needs the most."""
        has_updated, self._has_updated = self._has_updated, False
        if self._is_warm and any(event.guard.in_backward for event in recording.events):
            self._timed_steps += 1
            if has_updated:
                self._traces.append(recording.to_trace()[0])
        self._is_warm |= has_updated
        if self._traces and self._timed_steps >= _TIMED_STEPS:
            self._conclude("")

    def _conclude(self, cause: str) -> None:
        """On any thread. `cause` completes "The script ...", should it have come too early."""
        if os.getpid() != self._process:
            return
        self._concluding.acquire()  # another thread waits here for the end
        if threading.current_thread() is threading.main_thread():  # handlers run there, and save
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
        self._guard.exempt_thread, status = threading.get_ident(), 1
        try:
            try:
                status = self._show(self._forecast(cause))
            except SnugfitError as error:
                status = self._show(error)
        except Exception:
            traceback.print_exc()
        finally:
            self._exit(status)

    def _forecast(self, cause: str) -> Forecast:
        manager = self._runtime._manager
        if not (manager and self._traces):
            raise SnugfitError(
                f"A forecast needs two training steps, and before those the script {cause}."
            )
        fixed_bytes = manager.measure_fixed_bytes()
        traces = sorted(self._traces, key=lambda trace: Planner(trace).peak_bytes)
        measured = manager.budget
        budget = dataclasses.replace(
            measured, total_bytes=self._requested_bytes or measured.total_bytes
        )
        if manager.throttle:
            manager.throttle.charge()
        return Forecaster(typical(traces), fixed_bytes, budget, manager.meter.limit).forecast(None)

    def _exit(self, status: int) -> NoReturn:
        try:
            ledger.save()
            self._guard.clean_up()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            for worker in multiprocessing.active_children():
                worker.kill()
        finally:
            os._exit(status)
