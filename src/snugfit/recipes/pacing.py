"""A run and its drive's write credit: it is refused at the start, or waits where it can stop."""

import dataclasses
import math
from collections.abc import Callable

from snugfit.memory.wear.throttle import Throttle
from snugfit.memory.wear.write_limit import Pace
from snugfit.recipes.batching import LEADING_BATCHES

# A run that has come this far waits for credit, and is not refused.
_STARTING_BATCHES = 50


class Pacing:
    """With no throttle, as under a write limit of the user's own, it does nothing."""

    def __init__(self, throttle: Throttle | None, batches_per_step: int) -> None:
        self._throttle, self._batches_per_step = throttle, batches_per_step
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
