"""A column of any length, thinned as it is read."""

import math
from dataclasses import dataclass

_MAX_BUCKETS = 400
_LARGEST = 1e200  # no axis can be computed far past this


@dataclass(slots=True)
class Bucket:
    """Neighbouring values. The extremes are kept, so that thinning hides no spike."""

    count: int
    step_sum: float
    total: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return self.step_sum / self.count

    @property
    def mean(self) -> float:
        return self.total / self.count

    def absorb(self, other: "Bucket") -> "Bucket":
        self.count += other.count
        self.step_sum += other.step_sum
        self.total += other.total
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


class Series:
    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.width = 1  # values in a full bucket
        self.last = math.nan
        self.undrawable = 0  # values that are NaN or infinite
        self.first_undrawable_step = 0

    def add(self, step: float, value: float) -> None:
        self.last, buckets = value, self.buckets
        if not abs(value) < _LARGEST:
            if not self.undrawable:
                self.first_undrawable_step = int(step)
            self.undrawable += 1
            return
        if len(buckets) == _MAX_BUCKETS and buckets[-1].count == self.width:
            buckets[:] = map(Bucket.absorb, buckets[::2], buckets[1::2])
            self.width *= 2
        bucket = Bucket(1, step, value, value, value)
        if buckets and buckets[-1].count < self.width:
            buckets[-1].absorb(bucket)
        else:
            buckets.append(bucket)

    @property
    def low(self) -> float:
        return min(bucket.low for bucket in self.buckets)

    @property
    def high(self) -> float:
        return max(bucket.high for bucket in self.buckets)
