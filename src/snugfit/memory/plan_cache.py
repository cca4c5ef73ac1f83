"""The programs of a run, by operator sequence and size bucket, and the decision to make another."""

import dataclasses
import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

from snugfit.memory.plan_entry import Entry, Sizes
from snugfit.memory.reported_step import ReportedStep
from snugfit.memory.tiling.proofs import Proofs
from snugfit.plan.passes.chains import without_products
from snugfit.plan.planner import Planner, is_within_limit
from snugfit.plan.program import compile_program, places_of
from snugfit.plan.records import Machine, Plan
from snugfit.plan.simulator import simulate
from snugfit.trace.recording import Guard, Recording
from snugfit.trace.records import Trace
from snugfit.trace.scaling import BUCKET_GROWTH, retimed, scaled
from snugfit.units import MIB

_MAX_ENTRIES = 24

# So many keep their recording, and can be revised without another recorded step.
_KEPT_RECORDINGS = 2

# Planning is rate-limited: a run may make this many plans at once, and earns one every few steps.
# An urgent plan, for steps that write too much, may take the limiter as far below zero.
_FREE_PLANS = 8
_STEPS_PER_PLAN = 10

# A lower bucket gets its own program once its steps outnumber the others by about this many.
_MAX_SMALL_STEPS = 4

# A plan that keeps running short is made again, with this much less room, then twice that.
_MIN_MARGIN_BYTES, _MAX_MARGIN_BYTES = 8 * MIB, 64 * MIB


class PlanCache:
    def __init__(
        self,
        planner: Callable[[Trace, Machine], Plan],
        make_room: Callable[[Recording], bool],
        proofs: Proofs | None = None,
    ) -> None:
        """`make_room` says whether planning for a recording fits in the budget, and sees to it."""
        self.entries: list[Entry] = []  # the latest to have served comes first
        self.plans_made = 0
        self.reported = ReportedStep()
        self._planner, self._make_room, self._proofs = planner, make_room, proofs
        self._previous: Entry | None = None
        self._credit = float(_FREE_PLANS)
        self._sequences = 0  # that have been planned
        self._unplanned: OrderedDict[int, None] = OrderedDict()  # sequences seen once, by hash
        self._steps = 0
        self._missed_at: int | None = None
        self._record_at: int | None = None

    @property
    def records(self) -> bool:
        return any(entry.program.records for entry in self.entries)

    @property
    def awaits_recording(self) -> bool:
        return self._record_at is not None

    def starting_with(self, guards: list[Guard], *, in_training: bool = False) -> list[Entry]:
        def start(entry: Entry) -> int:
            return entry.program.training_from if in_training else 0

        return [
            entry
            for entry in self.entries
            if entry.program.guards[start(entry) : start(entry) + len(guards)] == guards
        ]

    def choose(
        self, sizes: Mapping[Entry, Sizes], base_bytes: int, *, may_refine: bool = False
    ) -> Entry | None:
        """The tightest program of the likeliest sequence. None has the step recorded.

        With `may_refine`, that also happens where steps keep falling into a lower bucket.
        """
        fitting = [entry for entry in sizes if entry.fits(sizes[entry], base_bytes)]
        if not fitting and self._credit < 1 - _FREE_PLANS:  # then any is better than none
            fitting = [entry for entry in sizes if not entry.avoids_writes]
        if not fitting:
            return None
        expected = self._previous.follower if self._previous else None
        sequence = (expected if expected in fitting else fitting[0]).program.guards
        entry = min(
            (entry for entry in fitting if entry.program.guards == sequence),
            key=lambda entry: abs(entry.excess_bytes(sizes[entry], base_bytes)),
        )
        if may_refine and entry.program.has_actions:
            is_small = entry.program.growth(sizes[entry]) < BUCKET_GROWTH**-2
            entry.small_steps = max(entry.small_steps + (1 if is_small else -0.5), 0)
            if is_small and entry.small_steps >= _MAX_SMALL_STEPS and self._credit >= 1:
                entry.small_steps = 0
                return None
        return entry

    def wants_recording(self) -> bool:
        """At the start of a step: whether to record it whole, whatever programs there are."""
        if self._record_at is None or self._steps < self._record_at:
            return False
        self._record_at = None
        self._credit -= 1 / 2
        return True

    def note_miss(self) -> None:
        """This step has left its program, too late to be recorded. Its like is expected again
        after as many steps as it took this time."""
        steps, before = self._steps, self._missed_at
        if steps != before and self._credit >= 1:
            expected_at = steps + (1 if before is None else steps - before)
            self._record_at = min(expected_at, self._record_at or expected_at)
        self._missed_at = steps

    def note_executed(
        self, entry: Entry | None, machine: Machine, ran_short: bool, seconds: float
    ) -> Entry | None:
        """After a step that `entry` has served, or that has had no program to its end."""
        if entry and ran_short and entry.recording and not entry.find_room_bytes:
            # A recorded step is slower than an executed one, so it can afford more writes.
            actual = dataclasses.replace(entry.predicted, step_seconds=seconds)
            if not is_within_limit(actual, machine):
                entry.recording = retimed(entry.recording, seconds / entry.predicted.step_seconds)
                entry.served += 1
        return self._end_step(entry and self._revise(entry, machine, ran_short))

    def learn(self, recording: Recording, machine: Machine, wrote_too_much: bool) -> Entry | None:
        """After a recorded step. Plans for it if no program fits, and one is worth it."""
        required = [event for event in recording.events if not event.guard.is_optional]
        guards, elements = [e.guard for e in required], [e.elements for e in required]
        alike = [entry for entry in self.entries if entry.program.guards == guards]
        for entry in alike:
            sizes = [
                (at, elements[at]) for at, i in enumerate(entry.program.table) if i.checks_size
            ]
            is_small = entry.program.growth(sizes) < BUCKET_GROWTH**-2 and entry.program.has_actions
            if entry.fits(sizes, recording.base_bytes) and not is_small:
                ran_short = wrote_too_much or entry.has_run_short
                return self._end_step(self._revise(entry, machine, ran_short))

        # Steps whose forward passes agree are of one kind, whatever follows.
        forward = [*itertools.takewhile(lambda guard: not guard.in_backward, guards)]
        family = self.starting_with(forward) if len(forward) < len(guards) else alike
        if not self._may_plan(guards, known=bool(family), urgent=bool(family) or wrote_too_much):
            return self._end_step(None)
        margin_bytes = max((entry.margin_bytes for entry in alike), default=0)
        planned = self._plan_bucket(recording, family, machine, margin_bytes)
        if planned:
            planned.recorded_elements = elements
            planned.is_second_look = any(entry.find_room_bytes for entry in family)
            self.entries = [entry for entry in self.entries if not entry.has_run_short]
        return self._end_step(planned)

    def _end_step(self, entry: Entry | None) -> Entry | None:
        self._steps += 1
        self._credit = min(self._credit + 1 / _STEPS_PER_PLAN, _FREE_PLANS)
        self.entries.sort(key=lambda other: other is not entry)
        for other in self.entries[_KEPT_RECORDINGS:]:
            other.recording = None
        for other in self.entries[_MAX_ENTRIES:]:
            other.follower = None
        del self.entries[_MAX_ENTRIES:]
        if self._previous:
            self._previous.follower = entry
        self._previous = entry
        return entry

    def _revise(self, entry: Entry, machine: Machine, ran_short: bool) -> Entry | None:
        """Returns an entry that has served its step, or a new one in its place."""
        margin_bytes = entry.margin_bytes
        if entry.served and ran_short and not entry.find_room_bytes:
            margin_bytes = min(max(2 * margin_bytes, _MIN_MARGIN_BYTES), _MAX_MARGIN_BYTES)
        is_doubtful = bool(entry.find_room_bytes) and not entry.is_surely_over_limit
        is_stale = is_doubtful or margin_bytes != entry.margin_bytes or entry.is_outdated(machine)
        is_stale |= bool(entry.cuts_products and self._proofs and self._proofs.are_futile)
        if not (is_stale and self._may_plan(entry.program.guards, known=True, urgent=is_doubtful)):
            entry.served += 1
            return entry
        self.entries.remove(entry)  # without a recording, its next step makes one
        revised = self._plan(entry.recording, machine, margin_bytes) if entry.recording else None
        if revised:
            revised.is_second_look = bool(entry.find_room_bytes)
            revised.recorded_elements, revised.follower = entry.recorded_elements, entry.follower
            revised.blocks |= entry.blocks
        return revised

    def _may_plan(self, guards: Sequence[Guard], *, known: bool, urgent: bool) -> bool:
        """Control flow can make every step new, so after the first few a sequence must recur."""
        key = hash(tuple(guards))
        recurs = known or self._sequences < _FREE_PLANS // 2 or key in self._unplanned
        if recurs and self._credit >= (1 - _FREE_PLANS if urgent else 1):
            self._sequences += not known
            self._credit -= 1
            return True
        self._unplanned[key] = None
        if len(self._unplanned) > 1000:
            self._unplanned.popitem(last=False)
        return False

    def _plan_bucket(
        self, recording: Recording, family: list[Entry], machine: Machine, margin_bytes: int
    ) -> Entry | None:
        """Once a sequence has had two sizes, it is planned for the top of the bucket."""
        guards = [event.guard for event in recording.events if not event.guard.is_optional]
        for other in family:
            agreeing = itertools.takewhile(bool, map(operator.eq, guards, other.program.guards))
            elements = other.recorded_elements[: sum(agreeing)]
            larger = scaled(recording, elements, other.base_bytes)
            if larger is not recording:
                entry = self._plan(larger, machine, margin_bytes)
                if not (entry and entry.find_room_bytes) or other.find_room_bytes:
                    return entry
                self.entries.remove(entry)  # the top of the bucket would be over the write limit
                self.plans_made -= 1
                break
        return self._plan(recording, machine, margin_bytes)

    def _proved_plan(self, trace: Trace, machine: Machine) -> Plan:
        """Its chains cut no matrix product whose bits that would change."""
        while True:
            plan, proofs = self._planner(trace, machine), self._proofs
            failures = proofs.failures(plan.chains.cuts) if proofs and plan.chains else ()
            if not failures:
                return plan
            trace = without_products(trace, {cut.product for cut in failures})

    def _plan(self, recording: Recording, machine: Machine, margin_bytes: int) -> Entry | None:
        if not self._make_room(recording):
            return None
        trace, anchors = recording.to_trace()
        tighter = dataclasses.replace(machine, room_bytes=machine.room_bytes - margin_bytes)
        plan = self._proved_plan(trace, tighter)
        predicted = plan.predicted or simulate(trace, plan, tighter)
        if margin_bytes and not is_within_limit(predicted, machine):
            plan = self._proved_plan(trace, machine)  # a margin is not worth that
            predicted = plan.predicted or simulate(trace, plan, machine)
            margin_bytes = _MAX_MARGIN_BYTES
        self.reported.offer(recording, plan, machine)

        guards = [event.guard for event in recording.events]
        program = compile_program(trace, anchors, guards, plan)
        blocks = {
            place: event.blocks
            for place, event in zip(places_of(guards), recording.events, strict=True)
            if place in program.anchors
        }
        base_bytes = recording.base_bytes
        entry = Entry(program, machine, predicted, base_bytes, program.elements, blocks, recording)
        entry.margin_bytes = margin_bytes
        entry.cuts_products = bool(plan.chains and plan.chains.cuts)
        if not is_within_limit(predicted, machine):
            entry.find_room_bytes = functools.cache(functools.partial(_min_room, trace, machine))
        self.entries.insert(0, entry)
        if program.has_actions or entry.find_room_bytes:
            self.plans_made += 1
        else:  # a step that fits, as most evaluations do, gave the planner no work
            self._credit += 1
        return entry


def _min_room(trace: Trace, machine: Machine, allowed_bytes_per_second: float) -> int:
    limited = dataclasses.replace(machine, allowed_bytes_per_second=allowed_bytes_per_second)
    return Planner(trace).min_room_bytes(limited)
