"""The plans that a run has made, and the decision to make another."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.plan.records import Machine, Plan
from snugfit.trace.recording import Anchor, Event, Recording
from snugfit.trace.records import Trace

_MOST_PLAYS = 24

# A plan stretches to steps whose size differs by this share. The core absorbs the rest.
_SIZE_TOLERANCE = 0.06

# A run may make this many plans at once, and then earns one more every so many steps.
_FREE_PLANS = 8
_STEPS_PER_PLAN = 10


class Action(NamedTuple):
    """A move, in fractions of a storage so that it stretches with the batch."""

    leaves: bool
    anchor: Anchor
    start: float
    stop: float


@dataclass(eq=False)
class Play:
    """A plan for one sequence of operators at one size."""

    names: list[str]
    total_bytes: list[int]  # at each layer, as in `Event`
    actions: dict[int, list[Action]]  # by the layer that they precede
    machine: Machine
    latest: Sequence[Event]  # the last step that it served, which names its persistent storages
    follower: "Play | None" = None  # what came after that step

    def size_error(self, layer: int, total_bytes: int) -> float:
        planned_bytes = self.total_bytes[layer]
        return abs(planned_bytes - total_bytes) / max(planned_bytes, total_bytes, 1)


class Playbook:
    def __init__(self, planner: Callable[[Trace, Machine], Plan]) -> None:
        self.plays: list[Play] = []  # the latest to have served comes first
        self.plans_made = 0
        self._planner = planner
        self._previous: Play | None = None
        self._credit = float(_FREE_PLANS)
        self._unplanned: OrderedDict[int, None] = OrderedDict()  # sequences seen once, by hash

    def candidates(self) -> list[Play]:
        """The plays that the next step may follow, the likeliest first."""
        expected = self._previous.follower if self._previous else None
        return sorted(self.plays, key=lambda play: play is not expected)

    def learn(self, recording: Recording, machine: Machine) -> None:
        """Takes note of a finished step, and plans for it if no plan fits and one is worth it."""
        events = recording.events
        names = [event.name for event in events]
        self._credit = min(self._credit + 1 / _STEPS_PER_PLAN, _FREE_PLANS)

        def size_error(play: Play) -> float:
            return play.size_error(-1, events[-1].total_bytes)

        play = min((p for p in self.plays if p.names == names), key=size_error, default=None)
        fits = play is not None and size_error(play) <= _SIZE_TOLERANCE
        if play and fits and not _outdated(play.machine, machine):
            pass
        elif self._may_plan(names, known=play is not None):
            if play and fits:
                self.plays.remove(play)
            play = self._plan(recording, names, machine)
            self.plays.insert(0, play)

        if play:
            play.latest = events
            self.plays.sort(key=lambda other: other is not play)
        for dropped in self.plays[_MOST_PLAYS:]:
            dropped.follower = None
        del self.plays[_MOST_PLAYS:]
        if self._previous:
            self._previous.follower = play
        self._previous = play

    def _may_plan(self, names: list[str], known: bool) -> bool:
        """Control flow can make every step new, so later sequences have to come twice."""
        key = hash(tuple(names))
        recurs = known or key in self._unplanned or self.plans_made < _FREE_PLANS // 2
        if recurs and self._credit >= 1:
            self._credit -= 1
            return True
        self._unplanned[key] = None
        if len(self._unplanned) > 1000:
            self._unplanned.popitem(last=False)
        return False

    def _plan(self, recording: Recording, names: list[str], machine: Machine) -> Play:
        trace, anchors = recording.to_trace()
        plan = self._planner(trace, machine)
        self.plans_made += 1
        actions = defaultdict(list)
        for leaves, moves in ((True, plan.splits), (False, plan.merges)):
            for move in moves:
                size_bytes = trace.storages[move.storage].size_bytes
                start, stop = move.start_bytes / size_bytes, move.stop_bytes / size_bytes
                actions[move.layer].append(Action(leaves, anchors[move.storage], start, stop))
        totals = [event.total_bytes for event in recording.events]
        return Play(names, totals, dict(actions), machine, recording.events)


def _outdated(then: Machine, now: Machine) -> bool:
    """Whether the room or the drive has changed by more than a plan can absorb."""
    gained_bytes = now.room_bytes - then.room_bytes
    margin_bytes = max(now.reservation_bytes, now.frame_bytes)
    speed = now.read_bytes_per_second / then.read_bytes_per_second
    return not (-margin_bytes <= gained_bytes <= 4 * margin_bytes and 0.5 <= speed <= 2)
