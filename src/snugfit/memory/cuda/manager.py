"""Joins a GPU's vTensors, its gate and the step loop for the length of one run."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import ClassVar

from snugfit.errors import SnugfitError, warn
from snugfit.memory.cuda import link
from snugfit.memory.cuda.backend import CudaBackend
from snugfit.memory.cuda.blocks import Ledger
from snugfit.memory.cuda.budget import GpuBudget
from snugfit.memory.cuda.device import Gpu
from snugfit.memory.cuda.dozing import Dozer
from snugfit.memory.cuda.gate import Gate
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.patches import patches
from snugfit.memory.cuda.pool import PinnedPool
from snugfit.memory.cuda.spill import SpillFile
from snugfit.memory.cuda.tiers import Tiers
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.manager import Manager, Tuning
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.review import Spill
from snugfit.memory.step_loop import StepLoop
from snugfit.torch_internals import gating, interceptor, require
from snugfit.units import KIB, format_size

_SMALLEST_BYTES = 128 * KIB

# On a Jetson, torch says this of an allocation that it refuses, though the gate then retries.
warnings.filterwarnings("ignore", "nvmlDeviceGetComputeRunningProcesses failed")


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
        backend = CudaBackend(self.vtensors, self.launcher)
        self.tape, self.ground = backend.tape, backend.ground
        self.plan_cache = PlanCache(tuning.planner, host.make_room_to_plan, backend.chains.proofs)
        self.loop = StepLoop(backend, self.tape, self.plan_cache, recomputes=tuning.recompute)
        self._dozer = Dozer(self.vtensors, self.launcher)
        self.vtensors.prepare_to_move = self._dozer.prepare_to_move
        self._gate = Gate(self.vtensors, self.launcher, backend, self.loop, self._dozer)
        self._guards = contextlib.ExitStack()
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
            self._guards.enter_context(patches(self.gpu, self.ledger, self._gate))
            self._guards.enter_context(gating(self._gate))
            self._guards.enter_context(self._dozer.guarding())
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
                self.launcher.find_tensors()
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
        has_finished = False
        with self._alone():
            self._begin_step()
            written_bytes, retries = self.tiers.file.written_bytes, self.launcher.retries
            evicted_bytes = self.vtensors.evicted_bytes
            is_ample = self._steps > 1 and not evicted_bytes
            # The trace is kept on the host.
            room_bytes = self._host.budget.room_bytes(
                self._host.counters().fixed_bytes, traced=True
            )
            self.loop.begin(room_bytes=room_bytes, is_ample=is_ample, drops_greedily=False)
            self._gate.begin_step(is_ample=is_ample)
        try:
            yield
            has_finished = True
        finally:
            with self._alone():
                self._gate.end_step(has_finished=has_finished)
                self.loop.end(has_finished=has_finished)
                self.ledger.end_step()
        with self._alone():
            self.tape.close()
            self.budget.sample_peak()
            if self.vtensors.evicted_bytes and not is_ample:
                evicted_bytes = self.vtensors.evicted_bytes - evicted_bytes
                has_written = self.tiers.file.written_bytes > written_bytes
                self._learn(has_written, evicted_bytes * (self.launcher.retries > retries))

    @functools.cached_property
    def _speeds(self) -> link.Speeds:
        measure = functools.partial(link.measure_speeds, self.gpu)
        return self.launcher.run("Timing the GPU's link", [], measure, 2 * link.PROBE_BYTES)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._gate.lock, interceptor().paused(), self.gpu.on(self.gpu.compute):
            yield

    def _begin_step(self) -> None:
        self.launcher.unpin_all()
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

    def _learn(self, has_written: bool, cleared_bytes: int) -> None:
        """`cleared_bytes` were evicted in a step in which the allocator ran out of memory."""
        loop, allowed = self.loop, self._host.meter.allowed_bytes_per_second
        speeds = self._speeds
        machine = link.machine_for(self.budget.planned_room_bytes, speeds, self.tiers, allowed)
        if loop.recording:
            copying = 1 / speeds.within
            loop.recording = dataclasses.replace(loop.recording, restore_seconds_per_byte=copying)
        entry = loop.learn(machine, wrote_too_much=has_written and not allowed)
        if entry and entry.served:
            self.budget.note_fragmentation(cleared_bytes)
        is_learning = bool(entry and entry.served < 2 and not entry.is_surely_over_limit)
        file, peak_bytes = self.tiers.file, self.tiers.peak_on_drive_bytes
        self._host.spill = Spill(file.written_bytes, is_learning, peak_bytes, file.read_bytes)

    def _hand_back(self) -> bool:
        """Brings every tensor back to the GPU and stands down, if they all fit."""
        if os.getpid() == self._process:
            try:
                with self._alone():
                    self.tape.close()
                    self.vtensors.catch_up()
                    self._gate.reach("The end", list(self.ledger.blocks.values()), lambda: None)
            except SnugfitError:
                return False
            self._guards.close()
        GpuManager._lingering = None
        return True
