"""Learns how much of each operator the device should take. It measures nothing itself."""

import enum
import math
import statistics
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

# Looking again at what has lost may cost this share of the time, or of the energy.
_CURIOSITY = 0.01

# A look is charged at least this share of a call, so that close rivals do not take turns for ever.
_MIN_CHARGE = 0.05

# The device must win by this much, and by the noise on top. Luck should not cost the last bits.
_MARGIN = 1.03

_NOISE_MEMORY = 50  # calls
_MAX_NOISE = 0.5  # of one call. More is a change of load

# The CPU's first call also sets its kernel up, so it gets a second after this many of other ways.
_CALLS_TO_SECOND_LOOK = 6

_REMEMBERED = 3  # costs of each way
_FIRST_SHARE = 0.25  # of the first shape. It is low, since a device may be very slow

_HOPE = 0.95  # of the best cost, below which the device alone must be expected to be tried

_MAX_SHAPES = 4096


class Way(enum.Enum):
    CPU = enum.auto()
    TOGETHER = enum.auto()
    DEVICE = enum.auto()


class Contest:
    """Picks the cheapest way, and tries the others again now and then."""

    def __init__(self) -> None:
        self._costs = {way: deque[float](maxlen=_REMEMBERED) for way in Way}
        self._credits = dict.fromkeys(Way, 0.0)
        self._runs = dict.fromkeys(Way, 0)
        self._stale: set[Way] = set()  # their next cost replaces all that is remembered

    def pick(self, trials: Mapping[Way, int], noise: float = 0) -> Way:
        """`trials` has the ways that are open, and how often each runs before it is judged."""
        # They take turns, or a machine that is still warming up would favour the last.
        if untried := [way for way, count in trials.items() if self._runs[way] < count]:
            return min(untried, key=lambda way: self._runs[way])
        if self._runs[Way.CPU] == 1 and sum(self._runs.values()) > _CALLS_TO_SECOND_LOOK:
            return Way.CPU
        costs = {way: self.cost(way, noise) for way in trials}
        best = min(costs, key=lambda way: costs[way])
        for way in [way for way in costs if way is not best]:
            self._credits[way] += _CURIOSITY * costs[best] / (len(costs) - 1)
            charge = max(costs[way] - costs[best], _MIN_CHARGE * costs[best])
            if self._credits[way] >= charge:
                self._credits[way] = 0
                self._stale.add(way)
                return way
        return best

    def record(self, way: Way, cost: float) -> None:
        if way in self._stale:
            self._stale.remove(way)
            self._costs[way].clear()
        self._costs[way].append(cost)
        self._runs[way] += 1

    def cost(self, way: Way, noise: float = 0) -> float:
        costs = self._costs[way] or [math.inf]
        return statistics.median_low(costs) * (1 if way is Way.CPU else _MARGIN + noise)

    def last_cost(self, way: Way) -> float | None:
        """Of a way that is in steady use."""
        costs = self._costs[way]
        return costs[-1] if len(costs) == _REMEMBERED and way not in self._stale else None


class Timing(NamedTuple):
    """Of one operator, in seconds for each unit of its work. The sides ran at once."""

    share: float
    wall_seconds: float
    cpu_seconds: float
    device_seconds: float


class _Shape:
    def __init__(self) -> None:
        self.contest = Contest()
        self.balance: float | None = None  # the share at which both sides would end together

    def may_win_alone(self) -> bool:
        """The device, if it is slowed as much as the CPU when both work."""
        costs = [self.contest.cost(way) for way in (Way.CPU, Way.TOGETHER)]
        return bool(self.balance and costs[0] * (1 / self.balance - 1) < _HOPE * min(costs))


class Tuner:
    """For speed. Each shape has a contest of its own."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, _Shape] = {}
        self._usual_balance = _FIRST_SHARE  # from which a new shape starts
        self._noise = 0.0  # the share by which one call differs from the last, on any shape

    def share(self, key: Hashable, *, can_split: bool) -> float:
        if key not in self._shapes and len(self._shapes) >= _MAX_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        shape = self._shapes.get(key) or self._shapes.setdefault(key, _Shape())
        balance = shape.balance or self._usual_balance
        # Three calls decide, so a shape that comes once a step settles in three. The first also
        # sets kernels up, and only shows the balance.
        trials = {Way.TOGETHER: 2, Way.CPU: 1} if can_split else {Way.CPU: 2, Way.DEVICE: 1}
        if shape.may_win_alone():
            trials[Way.DEVICE] = 1
        way = shape.contest.pick(trials, self._noise)
        return {Way.CPU: 0.0, Way.TOGETHER: balance, Way.DEVICE: 1.0}[way]

    def learn(self, key: Hashable, timing: Timing) -> None:
        if not (shape := self._shapes.get(key)):
            return
        share, wall_seconds, cpu_seconds, device_seconds = timing
        if last_seconds := shape.contest.last_cost(_way_of(share)):
            change = min(abs(wall_seconds / last_seconds - 1), _MAX_NOISE)
            self._noise += (change - self._noise) / _NOISE_MEMORY
        shape.contest.record(_way_of(share), wall_seconds)
        if _way_of(share) is Way.TOGETHER:
            cpu_pace, device_pace = cpu_seconds / (1 - share), device_seconds / share
            balance = cpu_pace / (cpu_pace + device_pace)
            shape.balance = (balance + (shape.balance or balance)) / 2
            self._usual_balance += (balance - self._usual_balance) / 4

    def note_refusal(self, key: Hashable, share: float, wall_seconds: float) -> None:
        """The share could not be had, and the CPU did it all. That counts as a clear loss."""
        if shape := self._shapes.get(key):
            shape.contest.record(_way_of(share), 2 * wall_seconds)


def _way_of(share: float) -> Way:
    return Way.CPU if share == 0 else Way.DEVICE if share == 1 else Way.TOGETHER


class EnergyTuner:
    """For joules. Sensors are too slow for one operator, so whole steps go one way at a time."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._contest = Contest()
        self.way = self._pick()
        self._seconds = self._joules = self._flops = 0.0

    def note_step(self, seconds: float, joules: float, flops: float) -> None:
        """Steps differ, as training and evaluation do, so joules count against their flops."""
        self._seconds += seconds
        self._joules += joules
        self._flops += flops
        if self._seconds >= self._window_seconds and self._flops:
            self._contest.record(self.way, self._joules / self._flops)
            self.way = self._pick()
            self._seconds = self._joules = self._flops = 0.0

    def _pick(self) -> Way:
        return self._contest.pick({Way.TOGETHER: 2, Way.CPU: 1, Way.DEVICE: 1})
