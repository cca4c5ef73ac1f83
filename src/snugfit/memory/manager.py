"""Joins the core, the step loop and the write limit for the length of one run."""

import contextlib
import functools
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from snugfit.memory.budget import AllocatorError, Budget, NoDriveError, NoRoomError
from snugfit.memory.cold.cooler import Cooler
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.backend import CpuBackend
from snugfit.memory.cpu.collectives import Collectives
from snugfit.memory.cpu.core import CoreOutOfMemory, Counters, Settings, load_core
from snugfit.memory.cpu.device_host import DeviceHost
from snugfit.memory.cpu.fault_server import FaultServer
from snugfit.memory.cpu.gate import Gate
from snugfit.memory.cpu.lookahead import Lookahead
from snugfit.memory.cpu.patches import patches
from snugfit.memory.neighbours import Neighbours
from snugfit.memory.optimizer_load import OptimizerLoad
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.recompute.saved import problem_with_recomputing
from snugfit.memory.review import Reviewer, Spill
from snugfit.memory.step_loop import StepLoop
from snugfit.memory.uncompiled import Uncompiled
from snugfit.memory.wear.mapped_writes import MappedWrites
from snugfit.memory.wear.throttle import Throttle
from snugfit.memory.wear.write_limit import WriteLimit, WriteMeter
from snugfit.plan.planner import make_plan, planning_bytes
from snugfit.plan.records import Machine, Plan
from snugfit.system import huge_pages
from snugfit.system.limits import AutomaticBudget, max_mappings, peak_bytes
from snugfit.system.wear import ledger
from snugfit.torch_internals import (
    existing_tensors,
    interceptor,
    plain_tensors,
    rehearse,
    settle_vector_maths,
    unsupported,
)
from snugfit.trace.recording import EVENT_BYTES, Recording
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
    cools: bool = True  # whether the libraries' pages and the heap may leave
    spares_drive: bool = False  # the heap is parked only as a last resort
    advises_optimizer: bool = True  # a command picks its own
    on_recording: Callable[[Recording], None] | None = None  # of every step. Nothing is planned
    dry_run: bool = False  # with that: all but the running operator's tensors are zeroed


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
    """Intercepts operators while memory is short. While it is ample, it only allocates."""

    def __init__(
        self,
        budget: Budget,
        automatic: AutomaticBudget | None,
        write_limit: WriteLimit,
        tuning: Tuning,
    ) -> None:
        hook_torch()
        settle_vector_maths()
        self.budget = budget
        self.meter = WriteMeter(write_limit)
        self.spill, self.optimizer_load = Spill(), OptimizerLoad()
        self.uncompiled = Uncompiled()
        self._tuning = tuning
        self._core = core = load_core()
        self._interceptor = interceptor()
        self._adopter = Adopter(core, max(tuning.smallest_bytes, tuning.page_bytes))
        backend = CpuBackend(core, self._adopter, budget.limit_bytes, tuning.page_bytes)
        self._backend = backend
        self.tiler, self.tape, self._pinner = backend.tiler, backend.tape, backend.pinner
        self.plan_cache = PlanCache(tuning.planner, self.make_room_to_plan, backend.chains.proofs)
        self.loop = StepLoop(backend, self.tape, self.plan_cache, recomputes=tuning.recompute)
        self.device_host = DeviceHost(core, self._pinner)
        self.reviewer = Reviewer(budget, self.meter, MappedWrites(core), self.loop)
        self.neighbours = Neighbours(core, budget, automatic)
        account = ledger.account_of(budget.swap_directory) if write_limit.automatic else None
        credit_bytes = account.balance().credit_bytes if account else math.inf
        self.cooler = Cooler(
            core,
            budget,
            credit_bytes,
            is_eager=bool(tuning.on_recording),
            spares_drive=tuning.spares_drive,
        )
        budget.returning_bytes = self.cooler.returning_bytes
        self.throttle: Throttle | None = None
        if write_limit.automatic and not tuning.dry_run:
            self.throttle = Throttle(core, budget, self.reviewer, self.cooler)
        self._fault_server = FaultServer(
            core, self.tape, self._pinner, budget.limit_bytes, self.loop, self.cooler
        )
        self._collectives = Collectives(core, budget, self._adopter)
        self._lookahead = Lookahead(core, budget, self.neighbours, self._fault_server)
        self._gate = Gate(
            backend, self.loop, budget, self._collectives, self.throttle, self._lookahead
        )
        self._ample = False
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
            forgetful=tuning.dry_run,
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
                core.make_room(0)
            except CoreOutOfMemory as failure:
                self.budget.entry_peak_bytes = peak_bytes()  # another run would reach it too
                raise self.budget.explain(failure, "Before any training, this process") from None
            stack.enter_context(patches(core, self._adopter))
            stack.enter_context(self._interceptor.restoring_overrides_for_hooks())
            stack.enter_context(self._collectives.watching())
            stack.enter_context(self.uncompiled.running())
            stack.callback(self._stop_intercepting)
            stack.enter_context(self._fault_server.running())
            if tuning.cools:
                self._fault_server.wake()
                self.cooler.arm()
            stack.enter_context(self.neighbours.watching())
            if self.throttle:
                stack.enter_context(self.throttle.running())
            stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            self._interceptor.handler = self._gate.handle
            self._interceptor.turn(True)
            with self._lookahead.ending():
                yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if os.getpid() != self._process:  # a forked child is outside the budget
            with self._lookahead.ending():
                yield
            return
        self.cooler.before_step()
        self.neighbours.before_step()
        if self._ample and self.budget.ceded_bytes:
            self._ample = self._fits_easily(self.counters())
        pinner = self._pinner
        home_thread, pinner.thread = pinner.thread, threading.get_ident()
        has_finished, was_ample = False, self._ample
        try:
            before = self._begin_step()
            try:
                with self._lookahead.ending():
                    yield
                self._fault_server.restore_all()
                has_finished = True
            finally:
                after = self._end_step(before, has_finished=has_finished)
                self._backend.sleep() if self._ample else self._backend.wake()
                if pinner.thread != home_thread:
                    self._interceptor.turn(False)
        finally:
            pinner.thread = home_thread

        if not self._tuning.on_recording:
            self.reviewer.review(before, after, self.spill, is_ample=was_ample or self._ample)
        elif recording := self.loop.recording:
            self._tuning.on_recording(recording)
        if self.throttle:
            self.throttle.charge()

    def make_room_to_plan(self, recording: Recording) -> bool:
        """The trace and the planner's memory are not tensors, so nothing gates them."""
        operators, storages = len(recording.events), len(recording.blocks)
        try:
            self._core.make_room(planning_bytes(operators, storages) + EVENT_BYTES * operators)
        except CoreOutOfMemory:
            return False
        return True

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

    def measure_fixed_bytes(self) -> int:
        """What the job would hold besides tensors if memory were short, with its children."""
        before = self.counters()
        self._core.minimize_fixed_bytes()
        self.neighbours.look()
        passing_bytes = before.max_fixed_bytes - before.fixed_bytes
        return int(self.counters().fixed_bytes + passing_bytes + self.budget.worker_bytes)

    def _begin_step(self) -> Counters:
        core, tuning = self._core, self._tuning
        self.restore_dropped()
        before = core.counters()
        core.begin_step()
        if not self._ample:
            self._set_slack(traced=True)
        # Where writes are free, swapping is mostly quicker than recomputing with no plan.
        is_limited = self.meter.allowed_bytes_per_second < math.inf and not tuning.dry_run
        room_bytes = self.budget.room_bytes(before.fixed_bytes, traced=True)
        self.loop.begin(room_bytes=room_bytes, is_ample=self._ample, drops_greedily=is_limited)
        if self.loop.greedy or self.plan_cache.records:
            self._fault_server.wake()
        core.request_drops(bool(self.loop.greedy))
        self._backend.sleep() if self._ample else self._backend.wake()
        return before

    def _end_step(self, before: Counters, *, has_finished: bool) -> Counters:
        core = self._core
        core.request_drops(False)
        self._backend.is_in_optimizer = False
        self._collectives.end_step()
        self.loop.end(has_finished=has_finished)
        core.end_step()
        if has_finished:
            self.cooler.after_step()
        after = core.counters()
        self._ample = after.evicted_bytes == before.evicted_bytes and self._fits_easily(after)
        self._set_slack(traced=False)
        return after

    def _before_optimizer(self, *_: object) -> None:
        if self._is_in_planned_step():
            self._backend.is_in_optimizer = True
            self.loop.stand_down()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_in_planned_step():
            if self._tuning.advises_optimizer:
                self.optimizer_load.note(optimizer)
            self._backend.is_in_optimizer = False
            self._backend.wake()

    def _is_in_planned_step(self) -> bool:
        if torch.compiler.is_compiling() or self._ample or not self.loop.run:
            return False
        return threading.get_ident() == self._pinner.thread and os.getpid() == self._process

    def _settle_account(self) -> None:
        if self.throttle and os.getpid() == self._process:
            self.throttle.charge()
            ledger.save()

    def _fits_easily(self, counters: Counters) -> bool:
        fixed_bytes = counters.fixed_bytes
        usable_bytes = fixed_bytes + self.budget.room_bytes(fixed_bytes, traced=False)
        # A step that starts as ample has no program. After an evaluation, training would swap.
        entries = self.plan_cache.entries
        if self._tuning.on_recording or any(entry.program.has_actions for entry in entries):
            return False
        live_bytes = max([counters.peak_live_bytes, *(e.predicted.peak_bytes for e in entries)])
        return bool(fixed_bytes + live_bytes <= _AMPLE_SHARE * usable_bytes)

    def _set_slack(self, *, traced: bool) -> None:
        counters = self.counters()
        slack_bytes = self.budget.slack_bytes(counters.fixed_bytes, traced=traced)
        poolable_bytes = slack_bytes - self.budget.slack_bytes(counters.fixed_bytes, traced=True)
        if self._tuning.dry_run:  # it keeps the frames that its largest operator needs, and no more
            kept_bytes = counters.fixed_bytes + max(counters.largest_operator_bytes, 64 * MIB)
            slack_bytes = max(slack_bytes, self.budget.limit_bytes - kept_bytes)
        self._core.set_slack(slack_bytes, 0 if self._tuning.dry_run else poolable_bytes)

    def _stop_intercepting(self) -> None:
        self._core.set_alarm(None)
        self._interceptor.stop()
