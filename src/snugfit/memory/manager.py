"""Joins the core, the tracer and the planner for the length of one run."""

import contextlib
import functools
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from snugfit.memory.budget import AllocatorError, Budget, NoDriveError, NoRoomError
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.backend import CpuBackend
from snugfit.memory.cpu.collectives import Collectives
from snugfit.memory.cpu.core import CoreOutOfMemory, Counters, Settings, load_core
from snugfit.memory.cpu.device_host import DeviceHost
from snugfit.memory.cpu.fault_server import FaultServer
from snugfit.memory.cpu.patches import patches
from snugfit.memory.cpu.pinning import Pinner
from snugfit.memory.executor import Executor
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.recompute.saved import SavedTensors, problem_with_recomputing
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.review import Reviewer, Spill
from snugfit.memory.tiling.tiler import Tiler
from snugfit.memory.tracer import Tracer
from snugfit.memory.uncompiled import Uncompiled
from snugfit.memory.wear.throttle import Throttle
from snugfit.memory.wear.write_limit import WriteLimit, WriteMeter
from snugfit.plan.planner import make_plan
from snugfit.plan.records import Machine, Plan
from snugfit.system import huge_pages
from snugfit.system.limits import max_mappings
from snugfit.system.wear import ledger
from snugfit.torch_internals import (
    existing_tensors,
    interceptor,
    plain_tensors,
    rehearse,
    settle_vector_maths,
    unsupported,
)
from snugfit.trace.recording import Event, Recording
from snugfit.trace.records import Trace
from snugfit.units import FRAME_BYTES, KIB, MIB

# Memory is ample while a step needs no more than this share of what it may use.
_AMPLE_SHARE = 0.85


@dataclass(frozen=True)
class Tuning:
    """What tests, benchmarks and commands vary. It is not public."""

    planner: Callable[[Trace, Machine], Plan] = make_plan
    page_bytes: int = mmap.PAGESIZE
    smallest_bytes: int = 32 * KIB  # smaller tensors stay on the heap and never move
    max_mappings: int | None = None
    drive_bytes_per_second: int = 0  # throttles the drive, if not 0
    jitter_microseconds: int = 0  # delays transfers at random and poisons frames, if not 0
    recompute: bool = True
    max_operators: int = sys.maxsize  # a step that reaches this many goes on with no trace
    # Gets each step's trace. Nothing is planned, and all but the running operator's is zeroed.
    dry_run: Callable[[Trace], None] | None = None


@functools.cache
def hook_torch() -> None:
    """Makes the core torch's CPU allocator. Raises `SnugfitError` for a torch that will not do."""
    rehearse()
    if not load_core().hook_allocator(
        NoRoomError, NoDriveError, lambda: torch.UntypedStorage(1, device="cpu")
    ):
        raise unsupported("memory", "this build of torch does not let snugfit allocate its tensors")
    if problem := problem_with_recomputing():
        raise unsupported("memory", problem)


class Manager:
    """Traces and plans while memory is short. While it is ample, only the allocator is at work."""

    def __init__(self, budget: Budget, write_limit: WriteLimit, tuning: Tuning) -> None:
        hook_torch()
        settle_vector_maths()
        self.budget = budget
        self.meter = WriteMeter(write_limit)
        self.spill = Spill()
        self.plan_cache = PlanCache(tuning.planner)
        self.uncompiled = Uncompiled()
        self._tuning = tuning
        self._core = core = load_core()
        self._interceptor = interceptor()
        self._adopter = Adopter(self._core, max(tuning.smallest_bytes, tuning.page_bytes))
        self._pinner = Pinner(core, self._adopter)
        self.device_host = DeviceHost(core, self._pinner)
        self.tiler = Tiler(core, self._pinner, budget.limit_bytes)
        self._backend = CpuBackend(core, self.tiler, tuning.page_bytes)
        self.tape = Tape(self._backend)
        self._fault_server = FaultServer(core, self.tape, self._pinner, budget.limit_bytes)
        self._collectives = Collectives(core, budget, self._adopter)
        parts = self._adopter, self._pinner, self.tiler, self.tape, self._collectives
        self._tracer = Tracer(core, budget, *parts)
        self._recomputes = tuning.recompute
        self.reviewer = Reviewer(budget, self.meter, self.plan_cache)
        self.throttle: Throttle | None = None
        if write_limit.automatic and not tuning.dry_run:
            self.throttle = self._tracer.throttle = Throttle(core, budget, self.reviewer)
        self._ample = False
        self._previous_events: Sequence[Event] = ()
        self._process = os.getpid()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        core, tuning = self._core, self._tuning
        AllocatorError.budget = self.budget
        settings = Settings(
            limit_bytes=self.budget.limit_bytes,
            page_bytes=tuning.page_bytes,
            smallest_bytes=self._adopter.smallest_bytes,
            # A mapping splits in up to three where it is replaced in part; libraries need some too.
            max_mappings=tuning.max_mappings or max_mappings() // 3,
            drive_bytes_per_second=tuning.drive_bytes_per_second,
            jitter_microseconds=tuning.jitter_microseconds,
            forgetful=bool(tuning.dry_run),
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(huge_pages.no_larger_than(FRAME_BYTES))
            if not self.meter.limit.automatic:
                stack.enter_context(ledger.suspended())
            try:
                core.start(settings, self.budget.swap_directory)
                stack.callback(self._settle_account)
                stack.callback(core.stop)
                self._adopter.adopt(p for t in existing_tensors() for p in plain_tensors(t))
                self._set_slack(traced=False)
                core.make_room()
            except CoreOutOfMemory as failure:
                raise self.budget.explain(failure, "Before any training, this process") from None
            stack.enter_context(patches(core, self._adopter))
            stack.enter_context(self._interceptor.restoring_overrides_for_hooks())
            stack.enter_context(self._collectives.watching())
            stack.enter_context(self.uncompiled.running())
            stack.callback(self._stop_intercepting)
            stack.enter_context(self._fault_server.keeping())
            if self.throttle:
                stack.enter_context(self.throttle.running())
            self._interceptor.handler = self._tracer
            self._interceptor.turn(True)
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if os.getpid() != self._process:  # a forked child is outside the budget
            yield
            return
        core, tracer, pinner = self._core, self._tracer, self._pinner
        home_thread, pinner.thread = pinner.thread, threading.get_ident()
        executor = saved = None
        try:
            self.restore_dropped()
            before = core.counters()
            core.begin_step()
            if not self._ample:
                self._set_slack(traced=True)
                candidates = self.plan_cache.candidates()
                if any(play.recorded for play in candidates):
                    self._fault_server.wake()
                executor = Executor(core, self.tape, candidates, self._previous_events)
                saved = SavedTensors(self._backend) if self._recomputes else None
                tracer.report_to(executor, saved, self._tuning.max_operators)
            else:
                core.end_step()  # it would keep a record of every block that the step frees
            self._interceptor.turn(not self._ample)
            try:
                yield
                self._fault_server.restore_all()
            finally:
                tracer.report_to(None, None)
                self._collectives.end_step()
                blocks = core.end_step()
                counters = core.counters()
                self._set_ample(
                    counters.evicted_bytes == before.evicted_bytes and self._fits_easily(counters)
                )
                self._set_slack(traced=False)
                self._interceptor.turn(not self._ample and pinner.thread == home_thread)
        finally:
            pinner.thread = home_thread

        recording = None
        if executor and 0 < len(executor.events) < self._tuning.max_operators:
            recording = Recording(executor.events, blocks, saved.saved_only_from if saved else {})
            if self._ample:
                self.reviewer.note_ample(recording, counters)
                recording = None
            else:
                self._previous_events = executor.events
        if recording and self._tuning.dry_run:
            self._tuning.dry_run(recording.to_trace()[0])
        else:
            self.reviewer.review(recording, before, counters, self.spill)
        if self.throttle:
            self.throttle.charge()

    def make_room(self, size_bytes: int, purpose: str) -> None:
        """Returns when the process may grow by this much. `purpose` is the error's subject."""
        try:
            self._core.make_room(size_bytes)
        except CoreOutOfMemory as failure:
            raise self.budget.explain(failure, purpose) from None

    def await_credit(self) -> None:
        """Before a step."""
        if self.throttle and os.getpid() == self._process:
            self.throttle.before_step()

    def restore_dropped(self) -> None:
        """What an exception in a step has left dropped."""
        if os.getpid() == self._process:
            self._fault_server.restore_all()

    def counters(self) -> Counters:
        return self._core.counters()

    def _settle_account(self) -> None:
        if self.throttle and os.getpid() == self._process:
            self.throttle.charge()
            ledger.save()

    def _fits_easily(self, counters: Counters) -> bool:
        usable_bytes = self.budget.limit_bytes - self.budget.slack_bytes(
            counters.fixed_bytes, traced=False
        )
        needed_bytes = counters.fixed_bytes + counters.peak_live_bytes
        # An untraced step has no plan. After an evaluation, the next training step would swap.
        is_on_call = any(play.is_limited and play.recorded for play in self.plan_cache.plays)
        may_rest = not (is_on_call or self._tuning.dry_run)
        return may_rest and needed_bytes <= _AMPLE_SHARE * usable_bytes

    def _set_ample(self, ample: bool) -> None:
        if ample != self._ample:
            self._ample = ample
            self._core.set_alarm(self._on_shortage if ample else None)

    def _on_shortage(self) -> None:
        """Runs on the main thread, between two bytecodes, when memory stops being ample."""
        if threading.get_ident() == self._pinner.thread:
            self._interceptor.turn(True)

    def _set_slack(self, *, traced: bool) -> None:
        counters = self.counters()
        slack_bytes = self.budget.slack_bytes(counters.fixed_bytes, traced=traced)
        if self._tuning.dry_run:  # it keeps the frames that its largest operator needs, and no more
            kept_bytes = counters.fixed_bytes + max(counters.largest_operator_bytes, 64 * MIB)
            slack_bytes = max(slack_bytes, self.budget.limit_bytes - kept_bytes)
        self._core.set_slack(slack_bytes)

    def _stop_intercepting(self) -> None:
        self._core.set_alarm(None)
        self._interceptor.stop()
