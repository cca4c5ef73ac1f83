"""What a run may write, and whether it keeps to that."""

import math
import time
from dataclasses import dataclass

from snugfit.system.endurance import Endurance
from snugfit.units import DAYS_PER_YEAR, SECONDS_PER_DAY, format_days, format_size

_AIMED_YEARS = 5

# The limit counts as missed once this many steps have passed it, with no long calm between them.
_MOST_STRIKES = 5
_CALM_STEPS = 50

# Writes stop counting as one-off after this many steps in a row, since the learning does not end.
_MOST_LEARNING_STEPS = 16

# A rate is kept over about this long: so much of it can be saved up, and snapshots are spread so.
_WINDOW_SECONDS = 600


@dataclass(frozen=True)
class WriteLimit:
    bytes_per_day: float
    automatic: bool
    drive: Endurance

    @classmethod
    def of(cls, bytes_per_day: float | None, drive: Endurance) -> "WriteLimit":
        """None means "auto"."""
        if bytes_per_day is None:
            return cls(drive.total_bytes / (_AIMED_YEARS * DAYS_PER_YEAR), True, drive)
        return cls(bytes_per_day, False, drive)

    def __str__(self) -> str:
        if self.bytes_per_day == math.inf:
            return "unlimited"
        if self.bytes_per_day == 0:
            return "no swap writes"
        rate = f"{format_size(self.bytes_per_day)} a day"
        return f"{rate}, for {_AIMED_YEARS} years of {self.drive}" if self.automatic else rate

    def describe_wear(self, bytes_per_day: float) -> str:
        life = format_days(self.drive.life_days(bytes_per_day))
        return f"{format_size(bytes_per_day)} a day, which would wear out {self.drive}, in {life}"


class WriteAccount:
    """Tells one-off writes from steady ones, and leaves swapping what snapshots do not take."""

    def __init__(self, limit: WriteLimit) -> None:
        self.limit = limit
        self.learning_bytes = 0  # written while a kind of step was being learned
        self.snapshot_bytes = 0
        self._debt_bytes = 0.0  # negative for what has been saved up
        self._strikes = self._calm_steps = self._learning_steps = 0
        # The first snapshot has no pace yet, and later ones are deltas.
        self._first_save_at: float | None = None
        self._saved_bytes = 0

    @property
    def snapshot_bytes_per_second(self) -> float:
        seconds = time.monotonic() - self._first_save_at if self._first_save_at else 0
        return self._saved_bytes / max(seconds, _WINDOW_SECONDS)

    @property
    def allowed_bytes_per_second(self) -> float:
        """For swapping."""
        return max(self.limit.bytes_per_day / SECONDS_PER_DAY - self.snapshot_bytes_per_second, 0)

    @property
    def is_overdrawn(self) -> bool:
        return self._debt_bytes > 0

    def note_snapshot(self, size_bytes: int) -> None:
        self.snapshot_bytes += size_bytes
        if self._first_save_at is None:
            self._first_save_at = time.monotonic()
        else:
            self._saved_bytes += size_bytes

    def note_step(self, written_bytes: int, seconds: float, *, learning: bool) -> bool:
        """Of a step and the time before it. Returns whether steady steps keep missing the limit."""
        self._learning_steps = self._learning_steps + bool(written_bytes) if learning else 0
        if learning and self._learning_steps <= _MOST_LEARNING_STEPS:
            self.learning_bytes += written_bytes
            return False
        if self.limit.bytes_per_day == math.inf:
            return False
        allowed = self.allowed_bytes_per_second
        excess_bytes = written_bytes - allowed * seconds
        self._debt_bytes = max(self._debt_bytes + excess_bytes, -allowed * _WINDOW_SECONDS)
        if excess_bytes > 0 and self.is_overdrawn:
            self._strikes, self._calm_steps = self._strikes + 1, 0
            return self._strikes >= _MOST_STRIKES
        self._calm_steps += 1
        if self._calm_steps >= _CALM_STEPS or self._debt_bytes < 0:
            self._strikes = 0
        return False
