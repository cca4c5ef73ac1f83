"""Joins the core, the tracer and the planner for the length of one run."""

import contextlib
import functools
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from snugfit.memory.adoption import Adopter
from snugfit.memory.budget import AllocationRefusedError, Budget
from snugfit.memory.core import Counters, RefusedError, Settings, load_core
from snugfit.memory.executor import Executor
from snugfit.memory.playbook import Playbook
from snugfit.memory.torch_internals import existing_tensors, interceptor
from snugfit.memory.tracer import Tracer
from snugfit.memory.tripwires import tripwires
from snugfit.plan.planner import make_plan
from snugfit.plan.records import Machine, Plan
from snugfit.system.limits import most_mappings
from snugfit.trace.recording import Event, Recording
from snugfit.trace.records import Trace
from snugfit.units import KIB, MIB

# Memory is ample while a step needs no more than this share of what it may use.
_AMPLE_SHARE = 0.85

# Assumed until the drive has been timed: an eMMC's speed.
_UNTIMED_BYTES_PER_SECOND = 250e6


@dataclass(frozen=True)
class Tuning:
    """What tests and benchmarks vary. It is not public."""

    planner: Callable[[Trace, Machine], Plan] = make_plan
    page_bytes: int = mmap.PAGESIZE
    smallest_bytes: int = 32 * KIB  # smaller tensors stay on the heap and never move
    most_mappings: int | None = None
    drive_bytes_per_second: int = 0  # throttles the drive, if not 0
    jitter_microseconds: int = 0  # delays transfers at random and poisons frames, if not 0
    hook_allocator: bool = True


@functools.cache
def hook_allocator() -> bool:
    """Makes the core torch's CPU allocator, if this build of torch allows it."""
    return load_core().hook_allocator(
        AllocationRefusedError, lambda: torch.UntypedStorage(1, device="cpu")
    )


class Manager:
    """Traces and plans while memory is short. While it is ample, only the allocator is at work."""

    def __init__(self, budget: Budget, tuning: Tuning) -> None:
        self.budget = budget
        self.owns_allocator = tuning.hook_allocator and hook_allocator()
        self.playbook = Playbook(tuning.planner)
        self._tuning = tuning
        self._core = load_core()
        self._interceptor = interceptor()
        self._adopter = Adopter(self._core, max(tuning.smallest_bytes, tuning.page_bytes))
        self._tracer = Tracer(self._core, budget, self._adopter, owns_allocator=self.owns_allocator)
        self._ample = False
        self._previous_events: Sequence[Event] = ()
        self._process = os.getpid()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        core, tuning = self._core, self._tuning
        AllocationRefusedError.budget = self.budget
        settings = Settings(
            limit_bytes=self.budget.limit_bytes,
            page_bytes=tuning.page_bytes,
            smallest_bytes=self._adopter.smallest_bytes if self.owns_allocator else 2**62,
            # A mapping splits in up to three where it is replaced in part; libraries need some too.
            most_mappings=tuning.most_mappings or most_mappings() // 3,
            drive_bytes_per_second=tuning.drive_bytes_per_second,
            jitter_microseconds=tuning.jitter_microseconds,
        )
        with contextlib.ExitStack() as stack:
            try:
                core.start(settings, self.budget.swap_directory)
                stack.callback(core.stop)
                self._adopter.adopt(existing_tensors())
                self._set_slack(traced=False)
                core.make_room()
            except RefusedError as refusal:
                raise self.budget.explain(refusal, "Before any training, this process") from None
            stack.enter_context(tripwires(core, self._adopter))
            stack.callback(self._stop_intercepting)
            self._interceptor.handler = self._tracer
            self._interceptor.turn(True)
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if os.getpid() != self._process:  # a forked child is outside the budget
            yield
            return
        core, tracer = self._core, self._tracer
        home_thread, tracer.thread = tracer.thread, threading.get_ident()
        evicted_before = core.counters().evicted_bytes
        older_blocks = core.begin_step()
        executor = None
        if not self._ample:
            self._set_slack(traced=True)
            executor = Executor(core, self.playbook.candidates(), self._previous_events)
            tracer.report_to(executor)
        self._interceptor.turn(not self._ample)
        try:
            yield
        finally:
            tracer.report_to(None)
            blocks = core.end_step()
            counters = core.counters()
            self._set_ample(
                counters.evicted_bytes == evicted_before and self._fits_easily(counters)
            )
            self._set_slack(traced=False)
            self._interceptor.turn(not self._ample and tracer.thread == home_thread)
            tracer.thread = home_thread
        if executor and executor.events and not self._ample:
            self._previous_events = executor.events
            self.playbook.learn(
                Recording(executor.events, blocks, older_blocks), self._machine(counters)
            )

    def counters(self) -> Counters:
        return self._core.counters()

    def _fits_easily(self, counters: Counters) -> bool:
        usable_bytes = self.budget.limit_bytes - self.budget.slack_bytes(
            counters.fixed_bytes, traced=False
        )
        needed_bytes = counters.fixed_bytes + counters.peak_live_bytes
        return self.owns_allocator and needed_bytes <= _AMPLE_SHARE * usable_bytes

    def _set_ample(self, ample: bool) -> None:
        if ample != self._ample:
            self._ample = ample
            self._core.set_alarm(self._on_shortage if ample else None)

    def _on_shortage(self) -> None:
        """Runs on the main thread, between two bytecodes, when memory stops being ample."""
        if threading.get_ident() == self._tracer.thread:
            self._interceptor.turn(True)

    def _set_slack(self, *, traced: bool) -> None:
        # Without the allocator every new tensor is a surprise.
        traced = traced and self.owns_allocator
        self._core.set_slack(self.budget.slack_bytes(self.counters().fixed_bytes, traced=traced))

    def _machine(self, counters: Counters) -> Machine:
        def speed(size_bytes: int, seconds: float) -> float:
            return size_bytes / seconds if size_bytes and seconds else _UNTIMED_BYTES_PER_SECOND

        slack_bytes = self.budget.slack_bytes(counters.fixed_bytes, traced=self.owns_allocator)
        room_bytes = max(self.budget.limit_bytes - slack_bytes - counters.fixed_bytes, 0)
        return Machine(
            room_bytes=room_bytes,
            write_bytes_per_second=speed(counters.written_bytes, counters.write_seconds),
            read_bytes_per_second=speed(counters.read_bytes, counters.read_seconds),
            reservation_bytes=min(8 * MIB, room_bytes // 16),
        )

    def _stop_intercepting(self) -> None:
        self._core.set_alarm(None)
        self._interceptor.stop()
