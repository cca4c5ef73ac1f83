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

from snugfit.memory.adoption import Adopter
from snugfit.memory.budget import AllocationRefusedError, Budget, NoDriveError, NoRoomError
from snugfit.memory.collectives import Collectives
from snugfit.memory.core import Counters, RefusedError, Settings, load_core
from snugfit.memory.executor import Executor
from snugfit.memory.lending import DeviceHost
from snugfit.memory.pinning import Pinner
from snugfit.memory.playbook import Playbook
from snugfit.memory.recompute.holders import Holders, problem_with_recomputing
from snugfit.memory.recompute.host_ground import HostGround
from snugfit.memory.recompute.keeper import Keeper
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.review import Reviewer, Spill
from snugfit.memory.throttle import Throttle
from snugfit.memory.tiling.tiler import Tiler
from snugfit.memory.tracer import Tracer
from snugfit.memory.tripwires import tripwires
from snugfit.memory.uncompiled import Uncompiled
from snugfit.memory.write_limit import WriteLimit, WriteMeter
from snugfit.plan.planner import make_plan
from snugfit.plan.records import Machine, Plan
from snugfit.system import huge_pages
from snugfit.system.limits import most_mappings
from snugfit.system.wear import ledger
from snugfit.torch_internals import (
    existing_tensors,
    interceptor,
    plain_tensors,
    rehearse,
    settle_vector_maths,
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
    most_mappings: int | None = None
    drive_bytes_per_second: int = 0  # throttles the drive, if not 0
    jitter_microseconds: int = 0  # delays transfers at random and poisons frames, if not 0
    hook_allocator: bool = True
    recompute: bool = True
    most_operators: int = sys.maxsize  # a step that reaches this many goes on with no trace
    # Gets each step's trace. Nothing is planned, and all but the running operator's is zeroed.
    dry_run: Callable[[Trace], None] | None = None


@functools.cache
def hook_allocator() -> bool:
    """Makes the core torch's CPU allocator, if this build of torch allows it."""
    return load_core().hook_allocator(
        NoRoomError, NoDriveError, lambda: torch.UntypedStorage(1, device="cpu")
    )


class Manager:
    """Traces and plans while memory is short. While it is ample, only the allocator is at work."""

    def __init__(self, budget: Budget, write_limit: WriteLimit, tuning: Tuning) -> None:
        rehearse()
        settle_vector_maths()
        self.budget = budget
        self.meter = WriteMeter(write_limit)
        self.spill = Spill()
        self.owns_allocator = tuning.hook_allocator and hook_allocator()
        self.playbook = Playbook(tuning.planner)
        self.uncompiled = Uncompiled()
        self._tuning = tuning
        self._core = core = load_core()
        self._interceptor = interceptor()
        self._adopter = Adopter(self._core, max(tuning.smallest_bytes, tuning.page_bytes))
        self._pinner = Pinner(core, self._adopter)
        self.device_host = DeviceHost(core, self._pinner)
        self.tiler = Tiler(
            core, self._pinner, budget.limit_bytes, owns_allocator=self.owns_allocator
        )
        self._ground = HostGround(core, self.tiler, tuning.page_bytes)
        self.tape = Tape(self._ground)
        self._keeper = Keeper(core, self.tape, self._pinner, budget.limit_bytes)
        self._collectives = Collectives(core, budget, self._adopter)
        parts = self._adopter, self._pinner, self.tiler, self.tape, self._collectives
        self._tracer = Tracer(core, budget, *parts, owns_allocator=self.owns_allocator)
        self._recomputes = (
            tuning.recompute and self.owns_allocator and not problem_with_recomputing()
        )
        self.reviewer = Reviewer(
            budget, self.meter, self.playbook, owns_allocator=self.owns_allocator
        )
        self.throttle: Throttle | None = None
        if write_limit.automatic and not tuning.dry_run:
            self.throttle = self._tracer.throttle = Throttle(core, budget, self.reviewer)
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
            except RefusedError as refusal:
                raise self.budget.explain(refusal, "Before any training, this process") from None
            stack.enter_context(tripwires(core, self._adopter, sees_frees=self.owns_allocator))
            stack.enter_context(self._interceptor.restoring_overrides_for_hooks())
            stack.enter_context(self._collectives.watching())
            stack.enter_context(self.uncompiled.running())
            stack.callback(self._stop_intercepting)
            stack.enter_context(self._keeper.keeping())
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
        executor = holders = None
        try:
            self.restore_dropped()
            before = core.counters()
            core.begin_step()
            if not self._ample:
                self._set_slack(traced=True)
                candidates = self.playbook.candidates()
                if any(play.recorded for play in candidates):
                    self._keeper.wake()
                executor = Executor(core, self.tape, candidates, self._previous_events)
                holders = Holders(self._ground) if self._recomputes else None
                tracer.report_to(executor, holders, self._tuning.most_operators)
            else:
                core.end_step()  # it would keep a record of every block that the step frees
            self._interceptor.turn(not self._ample)
            try:
                yield
                self._keeper.restore_all()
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
        if executor and 0 < len(executor.events) < self._tuning.most_operators:
            recording = Recording(executor.events, blocks, holders.loose_from if holders else {})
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
        except RefusedError as refusal:
            raise self.budget.explain(refusal, purpose) from None

    def await_credit(self) -> None:
        """Before a step."""
        if self.throttle and os.getpid() == self._process:
            self.throttle.before_step()

    def restore_dropped(self) -> None:
        """What an exception in a step has left dropped."""
        if os.getpid() == self._process:
            self._keeper.restore_all()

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
        is_on_call = any(play.is_limited and play.recorded for play in self.playbook.plays)
        may_rest = self.owns_allocator and not (is_on_call or self._tuning.dry_run)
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
        # Without the allocator every new tensor is a surprise.
        traced = traced and self.owns_allocator
        counters = self.counters()
        slack_bytes = self.budget.slack_bytes(counters.fixed_bytes, traced=traced)
        if self._tuning.dry_run:  # it keeps the frames that its largest operator needs, and no more
            kept_bytes = counters.fixed_bytes + max(counters.largest_operator_bytes, 64 * MIB)
            slack_bytes = max(slack_bytes, self.budget.limit_bytes - kept_bytes)
        self._core.set_slack(slack_bytes)

    def _stop_intercepting(self) -> None:
        self._core.set_alarm(None)
        self._interceptor.stop()
