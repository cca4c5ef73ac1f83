"""Says when a run passes its budget or its write limit."""

import math
import time

from snugfit.errors import BudgetError, warn
from snugfit.memory.manager import Manager
from snugfit.system import limits
from snugfit.units import MIB, SECONDS_PER_DAY, format_size

# Reading `/proc` after every step would slow short steps down.
_CHECK_SECONDS = 0.25


class Alerts:
    def __init__(self, manager: Manager, *, has_gpu_budget: bool) -> None:
        self.no_write_bytes = 0  # a budget that needs none, if this one wears the drive
        self.no_write_change = ""  # of optimizer, that would do as well
        self._manager, self._budget, self._meter = manager, manager.budget, manager.meter
        self._reported_peak_bytes = 0
        self._checked_at = -math.inf
        self._reported_writes = self._reported_snapshots = self._reported_workers = False
        self.has_gpu_budget = has_gpu_budget

    def after_step(self) -> None:
        if time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._check_memory()
        self._check_snapshots()
        self._check_writes()

    def at_exit(self) -> None:
        self._check_memory()
        self._check_snapshots()
        if self._meter.limit.automatic and not self.no_write_bytes and self._wears_drive():
            self._find_ways_to_no_writes()

    def at_entry(self, usable_bytes: int) -> None:
        budget_bytes = self._budget.total_bytes
        if (peak_bytes := limits.peak_bytes()) > budget_bytes:
            self._reported_peak_bytes = peak_bytes
            warn(
                f"This process peaked at {format_size(peak_bytes)} before the Runtime began, over "
                f"the budget of {format_size(budget_bytes)}. Raise memory, or load the model "
                "inside the block."
            )
        if budget_bytes > usable_bytes:
            warn(
                f"The budget is {format_size(budget_bytes)}, but only {format_size(usable_bytes)} "
                "is available. The kernel may kill this process before it reaches the budget."
            )

    def _check_memory(self) -> None:
        self._checked_at = time.monotonic()
        budget_bytes, peak_bytes = self._budget.total_bytes, limits.peak_bytes()
        if peak_bytes > max(budget_bytes, self._reported_peak_bytes):
            self._reported_peak_bytes = peak_bytes + 16 * MIB  # a creeping peak is not news
            warn(
                f"Memory peaked at {format_size(peak_bytes)}, over the budget of "
                f"{format_size(budget_bytes)}. Something other than a tensor grew faster than "
                "tensors could be moved out, such as an array, a decoded file or a workspace."
            )
        neighbours = self._manager.neighbours
        if neighbours.job_peak_bytes > max(budget_bytes, peak_bytes) and not self._reported_workers:
            self._reported_workers = True
            warn(
                f"With its child processes this job held {format_size(neighbours.job_peak_bytes)}, "
                f"over the budget of {format_size(budget_bytes)}. They took "
                f"{format_size(neighbours.worker_bytes)}, and tensors could not make way for that. "
                "Raise memory, or give the DataLoader fewer workers or a lower prefetch_factor."
            )

    def _check_writes(self) -> None:
        limit, verdict = self._meter.limit, self._manager.reviewer.verdict
        if limit.automatic or limit.bytes_per_day == math.inf:
            self._report_wear()
        elif verdict.find_budget_bytes:
            minimum_bytes = verdict.find_budget_bytes()
            raise BudgetError(
                f"This step needs {format_size(minimum_bytes)} to keep to its write limit "
                f"({limit}), but the budget is {self._budget}, where "
                f"swapping writes {format_size(verdict.bytes_per_day)} a day. The step itself has "
                "finished. Raise memory or write_limit, or use a smaller batch.",
                minimum_bytes,
            )

    def _wears_drive(self) -> bool:
        bytes_per_day = self._meter.pace.bytes_per_day or 0
        return bytes_per_day > self._meter.limit.drive.sustainable_bytes_per_day

    def _find_ways_to_no_writes(self) -> None:
        manager = self._manager
        self.no_write_bytes = manager.reviewer.no_write_budget_bytes(manager.counters())
        step = manager.plan_cache.reported.step
        if step and not self.has_gpu_budget and manager.make_room_to_plan(step.recording):
            self.no_write_change = manager.optimizer_load.remedy(step)

    def _report_wear(self) -> None:
        """Once, when steady steps have been measured to write faster than the drive can bear."""
        limit, reviewer = self._meter.limit, self._manager.reviewer
        bytes_per_day = self._meter.pace.bytes_per_day or 0
        if self._reported_writes or not self._wears_drive():
            return
        outlook = "For a long run, raise memory"
        if limit.automatic:
            if not reviewer.verdict.find_budget_bytes:
                return
            self._find_ways_to_no_writes()
            outlook = (
                "The job will wait once that drive's credit is spent, which `snugfit drive` "
                f"shows. For no writes, {self.no_write_change and f'{self.no_write_change}. Or '}"
                f"raise memory to {format_size(self.no_write_bytes)}"
            )
        self._reported_writes = True
        warn(
            f"Swapping writes {limit.describe_wear(bytes_per_day)}. The swap folder is "
            f"{self._budget.swap_directory}. {outlook} or shrink the batch."
        )

    def _check_snapshots(self) -> None:
        """No memory would help, and to skip a save is not snugfit's choice."""
        limit = self._meter.limit
        bytes_per_day = self._meter.snapshot_bytes_per_second * SECONDS_PER_DAY
        if 0 < limit.bytes_per_day < bytes_per_day and not self._reported_snapshots:
            self._reported_snapshots = True
            warn(
                f"Snapshots alone write {format_size(bytes_per_day)} a day at this pace, over the "
                f"write limit ({limit}). Save less often."
            )
