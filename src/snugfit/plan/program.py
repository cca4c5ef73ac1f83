"""A Program: a plan as one flat table, which the executor follows operator by operator.

A position in the table counts the operators that every step of the sequence has. Those that only
accumulate gradients have none, so one program serves every step of an accumulation.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.plan.records import Plan
from snugfit.trace.recording import Anchor, Guard
from snugfit.trace.records import Operator, Phase, Trace
from snugfit.units import MIB

# A step's size is judged by the first result of each shape, for this many of the heaviest shapes.
_SIZE_CHECKS = 24

# A smaller workspace fits in the slack, so its operator needs no room made for it.
_NOTICEABLE_WORKSPACE_BYTES = 4 * MIB

# An operator's position, and 0. For an optional one: the position before it, and 1, 2 and so on.
Place = tuple[int, int]


class Transfer(NamedTuple):
    """Evicts or prefetches part of a storage, in fractions so that it stretches with the batch."""

    evicts: bool
    place: Place  # of the storage's first use
    slot: int
    start: float
    stop: float


class Drop(NamedTuple):
    position: int  # of the operator that made the bytes
    output: int  # which of its results


class Recompute(NamedTuple):
    position: int
    consumes: bool  # what it changes in place is not needed afterwards


Action = Transfer | Drop | Recompute


class Instruction(NamedTuple):
    """For one operator. If it is plain, the executor compares its name and runs it."""

    name: str
    is_plain: bool
    guard: Guard
    before: tuple[Action, ...] = ()
    launches: bool = False  # with its operands pinned, and room made for its workspace
    records: bool = False  # its call goes on the tape
    watches: bool = False  # its autograd node saves something that is dropped
    checks_size: bool = False


@dataclass(frozen=True)
class Program:
    table: Sequence[Instruction]  # and one more, for the end of the step, which no operator matches
    guards: Sequence[Guard]
    # The segments are evaluation, training (forward with backward) and the update.
    training_from: int
    update_from: int
    elements: Sequence[int]  # of each operator's results, as planned for
    weights: Sequence[int]  # the bytes of all results that have the same shape
    anchors: frozenset[Place]  # the operators whose blocks a `Transfer` names

    @functools.cached_property
    def records(self) -> bool:
        return any(instruction.records for instruction in self.table)

    @functools.cached_property
    def has_actions(self) -> bool:
        return any(instruction.before for instruction in self.table)

    def growth(self, sizes: Sequence[tuple[int, int]]) -> float:
        """Estimates a step's size against the planned one, from (position, elements) so far."""
        known = [(at, count) for at, count in sizes if self.elements[at]]
        total = sum(self.weights[at] for at, _ in known)
        grown = sum(self.weights[at] * count / self.elements[at] for at, count in known)
        return grown / total if total else 1.0


def places_of(guards: Sequence[Guard]) -> list[Place]:
    places, position, extra = [], -1, 0
    for guard in guards:
        position, extra = (position, extra + 1) if guard.is_optional else (position + 1, 0)
        places.append((position, extra))
    return places


def compile_program(
    trace: Trace, anchors: Sequence[Anchor], guards: Sequence[Guard], plan: Plan
) -> Program:
    """`guards` has one for each of the trace's operators."""
    places = places_of(guards)
    required = [index for index, (_, extra) in enumerate(places) if not extra]
    operators = [trace.operators[index] for index in required]

    before: defaultdict[int, list[Action]] = defaultdict(list)
    for index, action in _actions(trace, anchors, places, plan):
        position, extra = places[index] if index < len(places) else (len(required), 0)
        before[position + bool(extra)].append(action)
    named = frozenset(a.place for some in before.values() for a in some if isinstance(a, Transfer))
    rewritten = plan.recomputation
    recorded = rewritten.recorded if rewritten else frozenset()
    dropped = (
        {f.storage for some in rewritten.forgets.values() for f in some} if rewritten else set()
    )
    weights, checks = _size_checks(trace, operators)

    table, mode = [], None
    written: set[int] = set()
    intern = functools.cache(Instruction)
    for position, (index, operator) in enumerate(zip(required, operators, strict=True)):
        guard, records = guards[index], index in recorded
        # The backend learns which state keeps changing from the writes that it sees.
        state = {i for i in operator.writes if trace.storages[i].first_index is None} - written
        written |= state
        needs_room = operator.tiled or operator.workspace_bytes >= _NOTICEABLE_WORKSPACE_BYTES
        launches = bool(records or needs_room or state or (position, 0) in named)
        watches = not dropped.isdisjoint(operator.saves)
        flags = launches, records, watches, position in checks
        actions = tuple(before.get(position, ()))
        is_plain = not (actions or any(flags)) and guard[1:] == mode
        table.append(intern(guard.name, is_plain, guard, actions, *flags))
        mode = guard[1:]
    table.append(Instruction("", False, Guard("", False, False), tuple(before[len(required)])))

    training = [
        at for at, op in enumerate(operators) if op.phase in (Phase.FORWARD, Phase.BACKWARD)
    ]
    return Program(
        table,
        [guards[index] for index in required],
        training[0] if training else len(operators),
        training[-1] + 1 if training else len(operators),
        [operator.elements for operator in operators],
        weights,
        named,
    )


def _actions(
    trace: Trace, anchors: Sequence[Anchor], places: Sequence[Place], plan: Plan
) -> Iterator[tuple[int, Action]]:
    """In order, each with the index of the step's operator that it precedes."""
    rewritten = plan.recomputation
    storages = (rewritten.trace if rewritten else trace).storages
    transfers = defaultdict(list)
    for evicts, moves in ((True, plan.splits), (False, plan.merges)):
        for move in moves:
            own = rewritten.step_storages[move.storage] if rewritten else move.storage
            if own is not None and own < len(anchors):  # the core alone moves the others
                (index, slot), size_bytes = anchors[own], storages[move.storage].size_bytes
                span = move.start_bytes / size_bytes, move.stop_bytes / size_bytes
                transfers[move.layer].append(Transfer(evicts, places[index], slot, *span))
    if not rewritten:
        yield from ((index, move) for index, some in transfers.items() for move in some)
        return

    for layer, index in enumerate([*rewritten.step_layers, len(places)]):
        for forget in rewritten.forgets.get(layer, ()):
            output = trace.operators[forget.operator].results.index(forget.storage)
            yield index, Drop(places[forget.operator][0], output)
        for transfer in transfers.get(layer, ()):
            yield index, transfer
        if replay := rewritten.replays.get(layer):
            yield index, Recompute(places[replay.operator][0], replay.consumes)


def _size_checks(trace: Trace, operators: Sequence[Operator]) -> tuple[list[int], set[int]]:
    """Each operator's weight, and the positions to check."""
    totals: defaultdict[object, int] = defaultdict(int)
    firsts: dict[object, int] = {}
    for position, operator in enumerate(operators):
        if operator.elements:
            firsts.setdefault(operator.result_layouts, position)
            size_bytes = sum(trace.storages[index].size_bytes for index in operator.writes)
            totals[operator.result_layouts] += size_bytes
    heaviest = heapq.nlargest(_SIZE_CHECKS, totals, key=totals.__getitem__)
    weights = [totals[op.result_layouts] if op.elements else 0 for op in operators]
    return weights, {firsts[layouts] for layouts in heaviest}
