"""What follows a step: a plan for it if need be, and its writes weighed against the limit."""

import time
from collections.abc import Callable
from typing import NamedTuple

from snugfit.memory.budget import Budget
from snugfit.memory.core import Counters
from snugfit.memory.playbook import Playbook
from snugfit.memory.write_limit import WriteAccount
from snugfit.plan.records import Machine
from snugfit.trace.recording import Recording
from snugfit.units import MIB, SECONDS_PER_DAY

# Assumed until the drive has been timed: an eMMC's speed.
_UNTIMED_BYTES_PER_SECOND = 250e6

# The kernel's share of a move, which the operators lose where they use every core.
_MOVE_SECONDS_PER_BYTE = 0.2e-9


class Verdict(NamedTuple):
    bytes_per_day: float = 0  # of swap writes, at this step's pace
    # Only if the write limit cannot be met: finds a budget in which it can, which is slow.
    find_budget_bytes: Callable[[], int] | None = None


class Spill(NamedTuple):
    """What a GPU's backend has sent to the drive, which counts against the same limit."""

    written_bytes: int = 0  # so far
    is_learning: bool = False
    peak_bytes: int = 0  # that the drive has held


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
        self, budget: Budget, account: WriteAccount, playbook: Playbook, *, owns_allocator: bool
    ) -> None:
        self._budget, self._account, self._playbook = budget, account, playbook
        self._owns_allocator = owns_allocator
        self._reviewed_at, self._reviewed_bytes = time.monotonic(), 0

    def review(
        self, recording: Recording | None, before: Counters, after: Counters, spill: Spill
    ) -> Verdict:
        """The account takes the time and the writes since the last step too."""
        account = self._account
        seconds = max(time.monotonic() - self._reviewed_at, 1e-9)
        total_bytes = after.written_bytes + spill.written_bytes
        written_bytes = total_bytes - self._reviewed_bytes
        play = None
        if recording:
            allowed_bytes = account.allowed_bytes_per_second * seconds
            wrote_too_much = after.written_bytes - before.written_bytes > allowed_bytes
            self._playbook.showcase.fixed_bytes = after.most_fixed_bytes
            play = self._playbook.learn(recording, self._machine(after), wrote_too_much)
        self._reviewed_at, self._reviewed_bytes = time.monotonic(), total_bytes

        find_room_bytes = play.find_room_bytes if play and play.is_surely_over_limit else None
        # A plan's first step may still write what then stays on the drive for good.
        is_learning = spill.is_learning or bool(play and play.served < 2 and not find_room_bytes)
        is_missed = account.note_step(written_bytes, seconds, learning=is_learning)
        if find_room_bytes and written_bytes and account.is_overdrawn:
            is_missed = True

        def find_budget_bytes() -> int:
            room_bytes = find_room_bytes() if find_room_bytes else after.peak_live_bytes
            total_bytes = self._budget.total_for(after.most_fixed_bytes, room_bytes)
            if spill.peak_bytes:  # the host keeps a quarter of its room for itself
                return max(total_bytes, self._budget.total_bytes) + spill.peak_bytes * 4 // 3
            return total_bytes

        bytes_per_day = written_bytes * SECONDS_PER_DAY / seconds
        return Verdict(bytes_per_day, find_budget_bytes if is_missed else None)

    def note_ample(self, recording: Recording, counters: Counters) -> None:
        """A traced step that needs no plan is still one for the report."""
        self._playbook.showcase.fixed_bytes = counters.most_fixed_bytes
        self._playbook.showcase.offer(recording, None, self._machine(counters))

    def _machine(self, counters: Counters) -> Machine:
        def speed(size_bytes: int, seconds: float) -> float:
            return size_bytes / seconds if size_bytes and seconds else _UNTIMED_BYTES_PER_SECOND

        return machine_for(
            self._budget.room_bytes(counters.most_fixed_bytes, traced=self._owns_allocator),
            speed(counters.written_bytes, counters.write_seconds),
            speed(counters.read_bytes + counters.reread_bytes, counters.read_seconds),
            self._account.allowed_bytes_per_second,
        )
