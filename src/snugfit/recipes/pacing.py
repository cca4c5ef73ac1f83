"""A run and its drive's write credit: it is refused at the start, or waits where it can stop."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

from snugfit.memory.wear.throttle import Throttle
from snugfit.memory.wear.write_limit import Pace
from snugfit.recipes.batching import LEADING_BATCHES
from snugfit.system.wear import ledger
from snugfit.units import SECONDS_PER_DAY

# A run that has come this far waits for credit, and is not refused.
_STARTING_BATCHES = 50

# Snapshots come this often, unless they would take more than this share of the drive's credit.
_SAVE_SECONDS, _SNAPSHOT_SHARE = 600, 0.5

_LOOK_SECONDS = 60  # the account is a file


class Pacing:
    """With no throttle, as under a write limit of the user's own, it does nothing."""

    def __init__(self, throttle: Throttle | None, batches_per_step: int, folder: Path) -> None:
        """`folder` is for the run's files."""
        self._throttle, self._batches_per_step, self._folder = throttle, batches_per_step, folder
        self._credit_bytes, self._looked_at = 0.0, -math.inf
        self._batches = 0
        self._unlike_the_rest: Pace | None = None  # evaluation, and the longest batches

    def after_step(self, steps_left: int, seconds_left: float) -> None:
        """Raises `BudgetError` if the rest of the run would have to wait."""
        self._batches += self._batches_per_step
        if not (throttle := self._throttle) or not self._is_starting:
            return
        if self._unlike_the_rest:
            pace = throttle.pace.since(self._unlike_the_rest)
            in_time = seconds_left / pace.seconds_per_step if pace.seconds else math.inf
            throttle.require_credit(int(min(steps_left * self._batches_per_step, in_time)), pace)
        elif self._batches >= LEADING_BATCHES:
            self._unlike_the_rest = dataclasses.replace(throttle.pace)

    def seconds_between_saves(self, size_bytes: int, seconds_left: float) -> float:
        """So that the rest of the run's snapshots take no more than their share of the credit."""
        if not (self._throttle and (account := ledger.account_of(self._folder))):
            return _SAVE_SECONDS
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._credit_bytes = max(account.balance().credit_bytes, 0)
        per_second = self._credit_bytes / max(seconds_left, 1)
        per_second += account.bytes_per_day / SECONDS_PER_DAY
        return max(_SAVE_SECONDS, size_bytes / (_SNAPSHOT_SHARE * per_second))

    def pause(self, heed: Callable[[], object], *, swap_only: bool) -> None:
        """Calls `heed` at least once, and again and again while there is no credit."""
        while True:
            is_waiting = self._throttle and self._throttle.nap(
                swap_only=swap_only, refuses=self._is_starting
            )
            heed()
            if not is_waiting:
                return

    @property
    def _is_starting(self) -> bool:
        return self._batches <= max(_STARTING_BATCHES, 2 * self._batches_per_step)
