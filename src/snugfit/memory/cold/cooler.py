"""Decides when the libraries' pages are dropped, and the heap is parked on the drive.

That is the first time that memory is short, and again if the heap has grown by then.
"""

import contextlib
import math
import shutil
import sys
import threading
import time
from collections.abc import Callable

from snugfit.memory.budget import Budget
from snugfit.memory.cold.freezing import freeze_libraries
from snugfit.memory.cpu.core import Core
from snugfit.units import GIB, MIB

# The growth of the heap that is worth another round, if so many new modules are its cause.
_GROWTH_BYTES, _IMPORTED_MODULES = 32 * MIB, 50

# Other growth may be pages that are in use and have come back. So this doubles with each round.
_DATA_GROWTH_BYTES = 192 * MIB

# A heap beyond this is the program's data, which it will read again.
_MAX_PARKED_BYTES = GIB

# About so much comes back in the first step after a round, and at Python's shutdown.
_RETURNING_BYTES, _SHUTDOWN_BYTES = 128 * MIB, 112 * MIB

# Pages that steps do not use, such as the planner's, leave again once there are so many.
_RETURNED_BYTES = 12 * MIB

# Beside the heap, this holds the libraries' pages that are in use and the operands of a token.
_UNPARKED_ROOM_BYTES = 160 * MIB

# Set-up and a first step touch much that later steps do not. It leaves before each of these.
_SETTLING_STEPS = 2

# A fork keeps the heap's pages in memory. So they leave before one if they crowd the budget.
_CROWDING_SHARE = 1 / 3
_FORK_RETRY_SECONDS = 10


class Cooler:
    def __init__(
        self, core: Core, budget: Budget, credit_bytes: float, *, is_eager: bool, spares_drive: bool
    ) -> None:
        """`credit_bytes` is what may be written to the swap folder's drive.

        An eager one acts as it would in a tight budget, for a run that is measured for a forecast.
        One that spares the drive parks the heap only where tensors would have next to no room.
        """
        self.parked_bytes = 0
        self.warm_fixed_bytes = 0  # what would not be tensors, had nothing left. 0 before a round
        self._core, self._budget = core, budget
        self._max_bytes = min(credit_bytes / 2, _MAX_PARKED_BYTES)
        self._data_growth_bytes = _DATA_GROWTH_BYTES
        self._modules = self._left_bytes = 0  # after the last round
        self._settled_bytes = 0  # not tensors, as expected after a step. 0 once one has run
        self._is_step_whole = False  # nothing has left since it began
        self._used_bytes = 0  # of the libraries and the parked heap, by a steady step
        self._has_dropped = False  # those, since that was measured
        self._retry_at = math.inf
        self._is_eager, self._spares_drive, self._is_armed = is_eager, spares_drive, False
        self._round_steps = 0  # that have begun since the last round
        self._lock = threading.Lock()

    def arm(self) -> None:
        """From now on the core asks the fault server for `serve`."""
        self._is_armed = True
        self._core.cool_above(_GROWTH_BYTES)

    def serve(self, leave_out: Callable[[float], None]) -> None:
        """The main thread stands still meanwhile, so nothing here may wait for a lock."""
        if not self._lock.acquire(blocking=False):
            time.sleep(0.001)  # a fork is cooling, and the request comes again
            return
        try:
            self._core.pause_main_thread(True)
            started = time.perf_counter()
            self._cool()
            leave_out(time.perf_counter() - started)
        finally:
            self._lock.release()
            self._core.pause_main_thread(False)

    def before_fork(self) -> None:
        if not self._is_armed:
            return
        with self._lock:
            share = self._core.counters().fixed_bytes / self._budget.total_bytes
            is_retry = time.monotonic() > self._retry_at
            if is_retry or self._is_eager or share > _CROWDING_SHARE:
                self._cool(is_retry=is_retry)

    def before_step(self) -> None:
        if self._is_eager:
            self.before_fork()
        if self._round_steps < _SETTLING_STEPS:
            self.drop_returned_pages()
        self._round_steps += 1
        self._is_step_whole = True

    def after_step(self) -> None:
        """The core counts returned pages only as it finds that they cannot go, so it tries now."""
        if not self._is_step_whole:
            return
        self._settled_bytes = 0
        if not self._has_dropped:
            return
        self._core.minimize_fixed_bytes()
        if self._round_steps >= _SETTLING_STEPS:
            counters, self._has_dropped = self._core.counters(), False
            self._used_bytes = max(self._used_bytes, counters.fixed_bytes - counters.heap_bytes)
            self._core.cool_above_mapped(self._used_bytes + _RETURNED_BYTES)

    def returning_bytes(self) -> int:
        """Of what has left, about so much is yet to come back for a step."""
        return int(max(self._settled_bytes - self._core.counters().fixed_bytes, 0))

    def drop_returned_pages(self) -> None:
        """Those that are unchanged, so nothing is written."""
        if self.warm_fixed_bytes:
            with self._lock:
                self._drop_returned_pages()

    def before_exit(self) -> None:
        core = self._core
        with self._lock:
            if self.parked_bytes and not core.make_room_cleanly(_SHUTDOWN_BYTES):
                core.drop_library_pages()
                if not core.make_room_cleanly(_SHUTDOWN_BYTES):
                    self._cool()

    def _cool(self, *, is_retry: bool = False) -> None:
        core, before = self._core, self._core.counters()
        growth_bytes = before.heap_bytes - self._left_bytes
        returned_bytes = before.fixed_bytes - before.heap_bytes - self._used_bytes
        has_imported = len(sys.modules) > self._modules + _IMPORTED_MODULES
        try:
            core.cool_above(0)  # a signal handler's operator must not wait for this thread
            if has_imported and growth_bytes > _GROWTH_BYTES // 2:
                self._run_round(before.fixed_bytes, has_imported=True)
            elif (
                is_retry
                or (self._spares_drive and not self._can_spare())
                or growth_bytes > self._data_growth_bytes
            ):
                self._data_growth_bytes *= 2
                self._run_round(before.fixed_bytes, has_imported=False)
            elif self._used_bytes and not self._has_dropped and returned_bytes > _RETURNED_BYTES:
                self._drop_returned_pages()  # such as those of an evaluation or a save
                self._settled_bytes = before.heap_bytes + self._used_bytes
                self._is_step_whole = False
        finally:
            core.cool_above(max(core.counters().heap_bytes, 0) + _GROWTH_BYTES)

    def _drop_returned_pages(self) -> None:
        """The core asks again only once a step has shown which of them are in use."""
        self._has_dropped = True
        self._core.cool_above_mapped(0)
        self._core.drop_library_pages()
        if self.parked_bytes:
            self._core.drop_parked_pages()

    def _run_round(self, fixed_bytes: int, *, has_imported: bool) -> None:
        core, self._modules = self._core, len(sys.modules)
        self._budget.has_cooled = True
        self.warm_fixed_bytes = max(self.warm_fixed_bytes, fixed_bytes + self.parked_bytes)
        if has_imported:
            core.drop_library_pages()  # which makes room for the freezing
        if (allowed_bytes := self._allowed_bytes()) and not core.may_have_pinned_pages():
            if has_imported:
                freeze_libraries(core)
            parking = core.park_heap(self._budget.swap_directory, allowed_bytes)
            self.parked_bytes += parking.written_bytes
            is_shared = parking.shared_bytes > _GROWTH_BYTES
            self._retry_at = time.monotonic() + _FORK_RETRY_SECONDS if is_shared else math.inf
        after = core.counters()
        self._left_bytes, self._round_steps, self._used_bytes = after.heap_bytes, 0, 0
        self._is_step_whole = False
        core.cool_above_mapped(0)
        freed_bytes = max(self.warm_fixed_bytes - after.fixed_bytes, 0)
        self._settled_bytes = after.fixed_bytes + min(freed_bytes // 3, _RETURNING_BYTES)

    def _can_spare(self) -> bool:
        heap_bytes = self._core.counters().heap_bytes
        return bool(self._budget.limit_bytes - heap_bytes > _UNPARKED_ROOM_BYTES)

    def _allowed_bytes(self) -> int:
        """Most of a nearly full drive is left to swapping and checkpoints."""
        if self._spares_drive and self._can_spare():
            return 0
        with contextlib.suppress(OSError):
            free_bytes = shutil.disk_usage(self._budget.swap_directory).free
            return int(max(min(self._max_bytes - self.parked_bytes, free_bytes / 4), 0))
        return 0
