"""Cedes room to the job's child processes and, under `memory="auto"`, to other programs.

The core evicts to keep ceded room free, and the planner plans without it. But no allocation fails
for it and no operator is tiled for it, so a neighbour cannot stop the job or change its bits.
"""

import _thread
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import Core
from snugfit.system.children import descendants, measure_job
from snugfit.system.limits import AutomaticBudget
from snugfit.units import MIB, round_up

# How often to look for children, and at the machine's memory.
_LOOK_SECONDS, _MACHINE_SECONDS = 0.1, 0.25

# Reading the children's page tables may take this share of a core, and more while they grow.
_STEADY_DUTY, _GROWING_DUTY, _GROWING_SECONDS = 0.01, 0.2, 3

# A new child gets this long to start its program, if that is what it is for.
_EXEC_SECONDS = 0.02

# Room is kept for so long after it was last needed. Workers come back after each evaluation.
_WORKERS_HOLD_SECONDS, _PROGRAMS_HOLD_SECONDS = 300, 3

# Workers bring back up to about so much of the libraries and the parked heap.
_COLD_BYTES = 64 * MIB

# The job keeps the room of its largest operator and this much, with their slack, in any case.
_MIN_SPARE_BYTES = 16 * MIB


class Reserve:
    """Follows a need up at once, with a margin, and down late. So plans are seldom outdated."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.raised_at = self._needed_at = -math.inf

    def follow(self, needed_bytes: int, now: float, hold_seconds: float) -> int:
        if needed_bytes > self.size_bytes:
            self.raised_at = now
        if needed_bytes > self.size_bytes or now >= self._needed_at + hold_seconds:
            self.size_bytes = round_up(needed_bytes * 9 // 8, 4 * MIB)
        if needed_bytes >= self.size_bytes * 3 // 4:
            self._needed_at = now
        return self.size_bytes


class Neighbours:
    """`_lock` keeps the step's thread and the watching one from looking at the same time."""

    def __init__(self, core: Core, budget: Budget, automatic: AutomaticBudget | None) -> None:
        self.worker_bytes = 0  # the most that child processes have added
        self.job_peak_bytes = 0  # with them, as sampled
        self._core, self._budget, self._automatic = core, budget, automatic
        self._workers, self._programs = Reserve(), Reserve()
        self._children: set[int] = set()
        self._children_bytes = 0
        self._children_due_at = self._machine_due_at = -math.inf
        self._has_stepped = False
        self._lock = threading.Lock()
        self._ended, self._watch_ended = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside the core's run."""
        process = os.getpid()
        _thread.start_new_thread(self._watch, ())  # unseen by the program's `threading`
        try:
            yield
        finally:
            if os.getpid() == process:
                self._ended.set()
                self._watch_ended.wait()

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """For a child of snugfit's own, which has had room made for it."""
        return self._lock

    def before_step(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self.look()

    def look(self) -> None:
        with self._lock:
            self._measure_children()
            budget, now = self._budget, time.monotonic()
            # What has ended before the first step, such as a download, will not be back.
            hold_seconds = _WORKERS_HOLD_SECONDS * self._has_stepped
            budget.worker_bytes = self._workers.follow(self._children_bytes, now, hold_seconds)
            if self._automatic and now >= self._machine_due_at:
                self._machine_due_at = now + _MACHINE_SECONDS
                needed_bytes = self._automatic.yielded_bytes(self._children_bytes)
                reserved_bytes = self._programs.follow(needed_bytes, now, _PROGRAMS_HOLD_SECONDS)
                budget.yielded_bytes = reserved_bytes and min(reserved_bytes, self._spare_bytes())
            if (wanted_bytes := budget.worker_bytes + budget.yielded_bytes) or budget.ceded_bytes:
                budget.ceded_bytes = min(wanted_bytes, self._spare_bytes())
                self._core.cede(budget.ceded_bytes)

    def _watch(self) -> None:
        try:
            while not self._ended.wait(_LOOK_SECONDS):
                self.look()
        finally:
            self._watch_ended.set()

    def _spare_bytes(self) -> int:
        counters = self._core.counters()
        room_bytes = (counters.largest_operator_bytes + _MIN_SPARE_BYTES) * 8 // 7
        return int(max(self._budget.limit_bytes - counters.max_fixed_bytes - room_bytes, 0))

    def _measure_children(self) -> None:
        known, self._children = self._children, descendants()
        if not self._children:
            self._children_bytes = 0
            return
        if self._children - known:
            time.sleep(_EXEC_SECONDS)
            self._children &= descendants()
            self._workers.raised_at = time.monotonic()
        elif time.monotonic() < self._children_due_at:
            return
        started = time.thread_time()
        if job := measure_job(self._children, _COLD_BYTES * self._budget.has_cooled):
            self._children_bytes = job.children_bytes
            self.worker_bytes = max(self.worker_bytes, job.children_bytes)
            self.job_peak_bytes = max(self.job_peak_bytes, sum(job))
        now = time.monotonic()
        duty = _GROWING_DUTY if now < self._workers.raised_at + _GROWING_SECONDS else _STEADY_DUTY
        self._children_due_at = now + (time.thread_time() - started) / duty
