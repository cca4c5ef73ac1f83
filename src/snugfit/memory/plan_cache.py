"""The plans that a run has made, and the decision to make another."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable

from snugfit.memory.plays import Misfit, Play
from snugfit.memory.showcase import Showcase
from snugfit.plan.planner import Planner, is_within_limit
from snugfit.plan.records import Machine, Plan
from snugfit.plan.simulator import simulate
from snugfit.trace.recording import Recording
from snugfit.trace.records import Trace
from snugfit.units import MIB

_MAX_PLAYS = 24

# A plan stretches to steps whose size differs by this share. The core absorbs the rest.
_SIZE_TOLERANCE = 0.06

# A run may make this many plans at once, and then earns one more every so many steps.
_FREE_PLANS = 8
_STEPS_PER_PLAN = 10

# A plan that wrote more than it said is made again, with this much less room, then twice that.
_MIN_MARGIN_BYTES, _MAX_MARGIN_BYTES = 8 * MIB, 64 * MIB


class PlanCache:
    def __init__(self, planner: Callable[[Trace, Machine], Plan]) -> None:
        self.plays: list[Play] = []  # the latest to have served comes first
        self.plans_made = 0
        self.showcase = Showcase()
        self._planner = planner
        self._previous: Play | None = None
        self._credit = float(_FREE_PLANS)
        self._sequences = 0  # that have been planned
        self._unplanned: OrderedDict[int, None] = OrderedDict()  # sequences seen once, by hash

    def candidates(self) -> list[Play]:
        """The plays that the next step may follow, the likeliest first."""
        expected = self._previous.follower if self._previous else None
        return sorted(self.plays, key=lambda play: play is not expected)

    def learn(self, recording: Recording, machine: Machine, wrote_too_much: bool) -> Play | None:
        """Takes note of a finished step, and plans for it if no plan fits and one is worth it.

        Returns the play that is now this step's.
        """
        events = recording.events
        names = [event.name for event in events]
        self._credit = min(self._credit + 1 / _STEPS_PER_PLAN, _FREE_PLANS)

        def misfit(play: Play) -> Misfit:
            return play.misfit(-1, events[-1].total_bytes)

        alike = [play for play in self.plays if play.has_sequence(events)]
        for other in alike:
            other.is_one_off, other.latest = False, events  # one copy, since each takes megabytes
        play = min(alike, key=misfit, default=None)
        outgrown, _, error = misfit(play) if play else (False, False, 0)
        if play and not outgrown and error <= _SIZE_TOLERANCE:
            play = self._revise(play, recording, machine, wrote_too_much)
        elif self._may_plan(names, known=bool(play), urgent=outgrown or wrote_too_much):
            play = self._plan(recording, machine, play.margin_bytes if play else 0)
            play.is_one_off = not alike and hash(tuple(names)) not in self._unplanned
        elif play:
            play.served += 1

        if play:
            self.plays.sort(key=lambda other: other is not play)
        for dropped in self.plays[_MAX_PLAYS:]:
            dropped.follower = None
        del self.plays[_MAX_PLAYS:]
        if self._previous:
            self._previous.follower = play
        self._previous = play
        return play

    def _revise(
        self, play: Play, recording: Recording, machine: Machine, wrote_too_much: bool
    ) -> Play:
        """Returns a play that fits its step, or a new one in its place."""
        margin_bytes = play.margin_bytes
        if play.served and wrote_too_much and not play.find_room_bytes:
            margin_bytes = min(max(2 * margin_bytes, _MIN_MARGIN_BYTES), _MAX_MARGIN_BYTES)
        is_doubtful = bool(play.find_room_bytes) and not play.is_surely_over_limit
        is_stale = is_doubtful or margin_bytes != play.margin_bytes or _outdated(play, machine)
        if not (is_stale and self._may_plan(play.names, known=True, urgent=is_doubtful)):
            play.served += 1
            return play
        self.plays.remove(play)
        revised = self._plan(recording, machine, margin_bytes)
        revised.is_second_look = bool(play.find_room_bytes)
        return revised

    def _may_plan(self, names: list[str], known: bool, urgent: bool) -> bool:
        """Control flow can make every step new, so later sequences have to come twice.

        A step that writes too much, or has outgrown its plan, goes on so. It may borrow.
        """
        key = hash(tuple(names))
        is_early = self._sequences < _FREE_PLANS // 2
        recurs = known or is_early or key in self._unplanned
        if recurs and self._credit >= (1 - _FREE_PLANS if urgent else 1):
            self._sequences += not known
            self._credit -= 1
            return True
        self._unplanned[key] = None
        if len(self._unplanned) > 1000:
            self._unplanned.popitem(last=False)
        return False

    def _plan(self, recording: Recording, machine: Machine, margin_bytes: int) -> Play:
        trace, anchors = recording.to_trace()
        tighter = dataclasses.replace(machine, room_bytes=machine.room_bytes - margin_bytes)
        plan = self._planner(trace, tighter)
        predicted = simulate(trace, plan, tighter)
        if margin_bytes and not is_within_limit(predicted, machine):
            plan = self._planner(trace, machine)  # a margin is not worth that
            predicted, margin_bytes = simulate(trace, plan, machine), _MAX_MARGIN_BYTES
        self.plans_made += 1
        self.showcase.offer(recording, plan, machine)
        names = [event.name for event in recording.events]
        totals = [event.total_bytes for event in recording.events]
        play = Play(names, totals, machine, predicted, recording.events)
        play.margin_bytes = margin_bytes
        play.take(plan, trace, anchors)
        if not is_within_limit(play.predicted, machine):
            play.find_room_bytes = functools.cache(functools.partial(_min_room, trace, machine))
        self.plays.insert(0, play)
        return play


def _min_room(trace: Trace, machine: Machine, allowed_bytes_per_second: float) -> int:
    limited = dataclasses.replace(machine, allowed_bytes_per_second=allowed_bytes_per_second)
    return Planner(trace).min_room_bytes(limited)


def _outdated(play: Play, now: Machine) -> bool:
    """Whether the room, the drive or the limit has changed by more than a plan can absorb."""
    then = play.machine
    gained_bytes = now.room_bytes - then.room_bytes
    margin_bytes = max(now.reservation_bytes, now.frame_bytes)
    speed = now.read_bytes_per_second / then.read_bytes_per_second
    return not (
        -margin_bytes <= gained_bytes <= 4 * margin_bytes
        and 0.5 <= speed <= 2
        and is_within_limit(play.predicted, now) >= is_within_limit(play.predicted, then)
    )
