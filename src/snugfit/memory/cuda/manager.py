"""Joins a GPU's vTensors, its gate and the planner for the length of one run."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import ClassVar

from snugfit.errors import SnugfitError, warn
from snugfit.memory.cuda import link
from snugfit.memory.cuda.backend import CudaBackend
from snugfit.memory.cuda.blocks import Ledger
from snugfit.memory.cuda.budget import GpuBudget
from snugfit.memory.cuda.device import Gpu
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.patches import patches
from snugfit.memory.cuda.pool import PinnedPool
from snugfit.memory.cuda.spill import SpillFile
from snugfit.memory.cuda.tiers import Tiers
from snugfit.memory.cuda.tracer import Tracer
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.executor import Executor
from snugfit.memory.manager import Manager, Tuning
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.review import Spill
from snugfit.torch_internals import existing_tensors, gating, interceptor, require, storages_in
from snugfit.trace.recording import Event, Recording
from snugfit.units import KIB, format_size

_SMALLEST_BYTES = 128 * KIB


class GpuManager:
    """`guarding` must enclose the host's manager, and `running` lie inside it."""

    # One whose tensors did not fit on the GPU when its block ended. It goes on serving them.
    _lingering: ClassVar["GpuManager | None"] = None

    def __init__(self, gpu: Gpu, total_bytes: int | None, host: Manager, tuning: Tuning) -> None:
        require("gpu_memory")
        self.gpu, self._host = gpu, host
        gpu.start_libraries()
        self.budget = budget = GpuBudget(gpu, total_bytes, host.budget)
        self.ledger = Ledger(_SMALLEST_BYTES)
        self.tiers = Tiers(gpu, PinnedPool(gpu, budget.may_pin), SpillFile(host.budget))
        if host.throttle:
            host.throttle.spilled_bytes = lambda: self.tiers.file.written_bytes
        self.vtensors = VTensors(gpu, budget, self.ledger, self.tiers)
        self.launcher = Launcher(self.vtensors)
        self._backend = CudaBackend(self.vtensors, self.launcher)
        self.tape = Tape(self._backend)
        self.plan_cache = PlanCache(tuning.planner)
        self._tracer = Tracer(self.vtensors, self.launcher, self.tape)
        self._recomputes = tuning.recompute
        self._max_operators = tuning.max_operators
        self._guards = contextlib.ExitStack()
        self._previous_events: Sequence[Event] = ()
        self._steps = 0
        self._process = os.getpid()

    @classmethod
    def dismiss_lingering(cls) -> None:
        if cls._lingering and not cls._lingering._hand_back():
            raise SnugfitError(
                "The tensors of an earlier Runtime still do not fit on the GPU. Delete them, or "
                "move them to the CPU, before another Runtime begins."
            )

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        try:
            self._guards.callback(self.tiers.close)
            self._guards.callback(self.gpu.set_cap, None)
            self._guards.enter_context(patches(self.gpu, self.ledger, self._tracer))
            self._guards.enter_context(gating(self._tracer))
            yield
        finally:
            GpuManager._lingering = self
            if not self._hand_back():
                warn(
                    "The tensors do not all fit on the GPU, so snugfit goes on moving them after "
                    "the Runtime's block, with no plan. Move them to the CPU, or delete them."
                )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.budget.end)
            with self._alone():
                self.budget.start()
                storages = storages_in(list(existing_tensors()))
                self.launcher.blocks_of(filter(self.gpu.owns, storages))
                self.launcher.fit_under_cap()
            if (peak_bytes := self.gpu.usage().peak_reserved_bytes) > self.budget.total_bytes:
                warn(
                    f"torch had reserved {format_size(peak_bytes)} on the GPU before the Runtime "
                    f"began, over the budget of {format_size(self.budget.total_bytes)}. Move the "
                    "model there inside the block."
                )
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if os.getpid() != self._process:
            yield
            return
        interceptor().follow_gate()  # the step may be on a thread that is older than the block
        executor = saved = None
        with self._alone():
            self._begin_step()
            written_bytes, retries = self.tiers.file.written_bytes, self.launcher.retries
            evicted_bytes = self.vtensors.evicted_bytes
            if self._steps == 1 or self.vtensors.evicted_bytes:
                candidates = self.plan_cache.candidates()
                executor = Executor(self.vtensors, self.tape, candidates, self._previous_events)
                saved = SavedTensors(self._backend) if self._recomputes else None
                self._tracer.report_to(executor, saved, self._max_operators)
        try:
            yield
        finally:
            with self._alone():
                self.vtensors.catch_up()
                blocks = self.ledger.end_step()
                self._tracer.report_to(None, None)
        with self._alone():
            self.tape.close()
            self.launcher.profiles.read_timings()
            self.budget.sample_peak()
            events = executor.events if executor else []
            if 0 < len(events) < self._max_operators and self.vtensors.evicted_bytes:
                self._previous_events = events = self._timed(events)
                saved_only_from = saved.saved_only_from if saved else {}
                recording = Recording(events, blocks, saved_only_from, 1 / self._speeds.within)
                has_written = self.tiers.file.written_bytes > written_bytes
                evicted_bytes = self.vtensors.evicted_bytes - evicted_bytes
                self._learn(
                    recording, has_written, evicted_bytes * (self.launcher.retries > retries)
                )

    @functools.cached_property
    def _speeds(self) -> link.Speeds:
        measure = functools.partial(link.measure_speeds, self.gpu)
        return self.launcher.run("Timing the GPU's link", [], measure, 2 * link.PROBE_BYTES)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._tracer.lock, interceptor().paused(), self.gpu.on(self.gpu.compute):
            yield

    def _begin_step(self) -> None:
        self.tape.close()  # what an exception has left dropped
        self.launcher.look_at_memory()
        self._give_way_to_host()
        self._steps += 1
        self.ledger.begin_step()
        self.budget.begin_step()

    def _give_way_to_host(self) -> None:
        shares, pool = self.gpu.shares_memory, self.tiers.pool
        while (self.ledger.resident if shares else pool.size_bytes) and self.budget.is_host_short():
            if shares:
                self.budget.narrow()
                self.launcher.fit_under_cap()
            else:
                self.vtensors.shrink_pool()

    def _timed(self, events: list[Event]) -> list[Event]:
        pairs = zip(events, self._tracer.profiles, strict=False)
        return [event._replace(seconds=profile.seconds) for event, profile in pairs]

    def _learn(self, recording: Recording, has_written: bool, cleared_bytes: int) -> None:
        """`cleared_bytes` were evicted in a step in which the allocator refused something."""
        allowed = self._host.meter.allowed_bytes_per_second
        machine = link.machine_for(
            self.budget.planned_room_bytes, self._speeds, self.tiers, allowed
        )
        play = self.plan_cache.learn(recording, machine, has_written and not allowed)
        if play and play.served:
            self.budget.note_fragmentation(cleared_bytes)
        is_learning = bool(play and play.served < 2 and not play.is_surely_over_limit)
        self._host.spill = Spill(
            self.tiers.file.written_bytes, is_learning, self.tiers.peak_on_drive_bytes
        )

    def _hand_back(self) -> bool:
        """Brings every tensor back to the GPU and stands down, if they all fit."""
        if os.getpid() == self._process:
            try:
                with self._alone():
                    self.tape.close()
                    self.vtensors.catch_up()
                    self._tracer.reach("The end", list(self.ledger.blocks.values()), lambda: None)
            except SnugfitError:
                return False
            self._guards.close()
        GpuManager._lingering = None
        return True
