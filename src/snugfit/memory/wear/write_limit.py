"""What a run may write, and whether it keeps to that."""

import math
import operator
import time
from dataclasses import astuple, dataclass

from snugfit.system.endurance import AIMED_YEARS, Endurance
from snugfit.units import SECONDS_PER_DAY, format_days, format_size

# The limit counts as missed once this many steps have passed it, with no long calm between them.
_MAX_STRIKES = 5
_CALM_STEPS = 50

# Writes stop counting as one-off after this many steps in a row, since the learning does not end.
_MAX_LEARNING_STEPS = 16

# Nothing is projected from fewer steady steps.
_MIN_MEASURED_STEPS = 3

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
            return cls(drive.sustainable_bytes_per_day, True, drive)
        return cls(bytes_per_day, False, drive)

    def __str__(self) -> str:
        if self.bytes_per_day == math.inf:
            return "unlimited"
        if self.bytes_per_day == 0:
            return "no swap writes"
        rate = f"{format_size(self.bytes_per_day)} a day"
        return f"{rate}, for {AIMED_YEARS} years of {self.drive}" if self.automatic else rate

    def describe_wear(self, bytes_per_day: float) -> str:
        life = format_days(self.drive.life_days(bytes_per_day))
        return f"{format_size(bytes_per_day)} a day, which would wear out {self.drive}, in {life}"


@dataclass
class Pace:
    """Of the drive's traffic in steady steps, with the time between them."""

    steps: int = 0
    written_bytes: int = 0
    seconds: float = 0
    read_bytes: int = 0

    def since(self, earlier: "Pace") -> "Pace":
        return Pace(*map(operator.sub, astuple(self), astuple(earlier)))

    @property
    def is_measured(self) -> bool:
        return self.steps >= _MIN_MEASURED_STEPS

    @property
    def bytes_per_step(self) -> float:
        return self.written_bytes / max(self.steps, 1)

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / max(self.steps, 1)

    @property
    def bytes_per_day(self) -> float | None:
        return self.written_bytes * SECONDS_PER_DAY / self.seconds if self.is_measured else None


class WriteMeter:
    """Tells one-off writes from steady ones, and leaves swapping what snapshots do not take."""

    def __init__(self, limit: WriteLimit) -> None:
        self.limit = limit
        self.learning_bytes = 0  # written while a kind of step was being learned
        self.snapshot_bytes = 0
        self.pace = Pace()
        self._steps = 0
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

    def note_step(
        self, written_bytes: int, seconds: float, *, learning: bool, read_bytes: int = 0
    ) -> bool:
        """Of a step and the time before it. Returns whether steady steps keep missing the limit."""
        self._steps += 1
        self._learning_steps = self._learning_steps + bool(written_bytes) if learning else 0
        if learning and self._learning_steps <= _MAX_LEARNING_STEPS:
            self.learning_bytes += written_bytes
            return False
        if self._steps > 1:  # the first has the loading in it
            self.pace.steps += 1
            self.pace.written_bytes += written_bytes
            self.pace.read_bytes += read_bytes
            self.pace.seconds += seconds
        if self.limit.bytes_per_day == math.inf:
            return False
        allowed = self.allowed_bytes_per_second
        excess_bytes = written_bytes - allowed * seconds
        self._debt_bytes = max(self._debt_bytes + excess_bytes, -allowed * _WINDOW_SECONDS)
        if excess_bytes > 0 and self.is_overdrawn:
            self._strikes, self._calm_steps = self._strikes + 1, 0
            return self._strikes >= _MAX_STRIKES
        self._calm_steps += 1
        if self._calm_steps >= _CALM_STEPS or self._debt_bytes < 0:
            self._strikes = 0
        return False
