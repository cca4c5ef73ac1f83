"""What follows a step: a plan for it if need be, and its writes weighed against the limit."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import Counters
from snugfit.memory.step_loop import StepLoop
from snugfit.memory.wear.mapped_writes import MappedWrites
from snugfit.memory.wear.write_limit import WriteMeter
from snugfit.plan.records import Machine
from snugfit.units import MIB, SECONDS_PER_DAY, round_up

# Assumed until the drive has been timed: an eMMC's speed.
_UNTIMED_BYTES_PER_SECOND = 250e6

# The kernel's share of a move, which the operators lose where they use every core.
_MOVE_SECONDS_PER_BYTE = 0.2e-9


class Verdict(NamedTuple):
    bytes_per_day: float = 0  # of swap writes, at this step's pace
    # Only if the write limit cannot be met: finds a budget in which it can, which is slow.
    find_budget_bytes: Callable[[], int] | None = None
    # Whether writes may be about to end: there is a new plan within the limit, or no step so far.
    may_settle: bool = True


class Spill(NamedTuple):
    """What a GPU's backend has sent to the drive, which counts against the same limit."""

    written_bytes: int = 0  # so far
    is_learning: bool = False
    peak_bytes: int = 0  # that the drive has held
    read_bytes: int = 0  # so far


def machine_for(
    room_bytes: int, write_speed: float, read_speed: float, allowed_bytes_per_second: float
) -> Machine:
    return Machine(
        room_bytes,
        write_speed,
        read_speed,
        reservation_bytes=min(8 * MIB, room_bytes // 16),
        allowed_bytes_per_second=allowed_bytes_per_second,
        move_seconds_per_byte=_MOVE_SECONDS_PER_BYTE,
    )


class Reviewer:
    def __init__(
        self, budget: Budget, meter: WriteMeter, mapped: MappedWrites, loop: StepLoop
    ) -> None:
        self.meter, self.verdict = meter, Verdict()  # on the last step
        self.mapped = mapped
        self.planning_seconds = 0.0
        self.whole_bytes = 0  # the most that a step would have held, had no tensor left memory
        self.peak_live_bytes = 0
        self._budget, self._loop = budget, loop
        self._reviewed_at, self._reviewed_bytes = time.monotonic(), 0
        self._reviewed_read_bytes = 0
        self._find_budget_bytes: Callable[[float], int] | None = None  # for the last that wrote

    def review(self, before: Counters, after: Counters, spill: Spill, *, is_ample: bool) -> None:
        """The meter takes the time and the writes since the last step too."""
        meter, started = self.meter, time.monotonic()
        seconds = max(started - self._reviewed_at, 1e-9)
        total_bytes = self.swapped_bytes(after) + spill.written_bytes
        written_bytes = total_bytes - self._reviewed_bytes
        read_bytes = (
            after.read_bytes + after.reread_bytes + spill.read_bytes - self._reviewed_read_bytes
        )
        self._reviewed_read_bytes += read_bytes
        self.whole_bytes = max(self.whole_bytes, after.fixed_bytes + after.peak_live_bytes)
        self.peak_live_bytes = max(self.peak_live_bytes, after.peak_live_bytes)
        cache, entry = self._loop.cache, None
        cache.reported.fixed_bytes = after.max_fixed_bytes
        if not is_ample:
            allowed_bytes = meter.allowed_bytes_per_second * seconds
            wrote_too_much = after.written_bytes - before.written_bytes > allowed_bytes
            entry = self._loop.learn(self._machine(after), wrote_too_much=wrote_too_much)
        elif self._loop.recording:  # it needs no plan, but the report shows it
            cache.reported.offer(self._loop.recording, None, self._machine(after))
        self._reviewed_at, self._reviewed_bytes = time.monotonic(), total_bytes
        self.planning_seconds += self._reviewed_at - started

        is_over_limit = bool(entry and entry.is_surely_over_limit)
        # A plan's first step may still write what then stays on the drive for good.
        is_new = entry.served < 2 and not is_over_limit if entry else cache.awaits_recording
        # Small steps may come first, such as those with which a library sizes its model up.
        is_new |= is_ample and not cache.entries and after.written_bytes > before.written_bytes
        is_learning = spill.is_learning or is_new
        is_missed = meter.note_step(
            written_bytes, seconds, learning=is_learning, read_bytes=read_bytes
        )
        is_missed |= bool(is_over_limit and written_bytes and meter.is_overdrawn)
        find_room_bytes = entry.find_room_bytes if entry else None

        def find_budget_bytes(bytes_per_second: float) -> int:
            room_bytes = after.peak_live_bytes
            if find_room_bytes:  # what a first step leaves, such as moments, stays in later ones
                kept_bytes = 0 if is_over_limit else max(after.live_bytes - before.live_bytes, 0)
                room_bytes = find_room_bytes(bytes_per_second) + kept_bytes
            return self._budget_for(after, room_bytes, spill)

        if written_bytes:
            self._find_budget_bytes = find_budget_bytes
        at_limit = functools.partial(find_budget_bytes, meter.allowed_bytes_per_second)
        self.verdict = Verdict(
            written_bytes * SECONDS_PER_DAY / seconds,
            at_limit if is_missed else None,
            may_settle=is_learning and not find_room_bytes,
        )

    def swapped_bytes(self, counters: Counters) -> int:
        """All that has been written to the CPU's swap file. On any thread."""
        return int(counters.written_bytes and counters.written_bytes + self.mapped.count())

    def leave_out(self, seconds: float) -> None:
        """Time spent waiting for credit is no part of the job's pace."""
        self._reviewed_at += seconds

    def no_write_budget_bytes(self, now: Counters) -> int:
        if self._find_budget_bytes:
            return self._find_budget_bytes(0)
        return self._budget_for(now, now.peak_live_bytes, Spill())

    def _budget_for(self, counters: Counters, room_bytes: int, spill: Spill) -> int:
        """Always more than the present budget, which has not been enough."""
        present_bytes = self._budget.total_bytes - self._budget.yielded_bytes
        total_bytes = self._budget.total_for(counters.max_fixed_bytes, room_bytes)
        if spill.peak_bytes:  # the host keeps a quarter of its room for itself
            total_bytes = max(total_bytes, present_bytes) + spill.peak_bytes * 4 // 3
        return round_up(max(total_bytes, present_bytes + 16 * MIB), MIB)

    def _machine(self, counters: Counters) -> Machine:
        def speed(size_bytes: int, seconds: float) -> float:
            return size_bytes / seconds if size_bytes and seconds else _UNTIMED_BYTES_PER_SECOND

        # Pages that have left in mid-step are back in the next, and a plan must leave them room.
        settled_bytes = counters.fixed_bytes + self._budget.returning_bytes()
        return machine_for(
            self._budget.room_bytes(max(counters.max_fixed_bytes, settled_bytes), traced=True),
            speed(counters.written_bytes, counters.write_seconds),
            speed(counters.read_bytes + counters.reread_bytes, counters.read_seconds),
            self.meter.allowed_bytes_per_second,
        )
