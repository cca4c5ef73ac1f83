"""A Program: a plan as one flat table, which the executor follows operator by operator.

A position in the table counts the operators that every step of the sequence has. Those that only
accumulate gradients have none, so one program serves every step of an accumulation.
"""

import bisect
import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.plan.records import Defer, Plan, Recomputation, RunTiled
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


class CheckHolders(NamedTuple):
    """Before a backward pass, whose running node would count as a holder of what it unpacks."""


Action = Transfer | Drop | Recompute | CheckHolders


class Instruction(NamedTuple):
    """For one operator. If it is plain, the executor compares its name and runs it."""

    name: str
    is_plain: bool
    has_blocks: bool  # or else all its tensors are too small to move
    guard: Guard
    before: tuple[Action, ...] = ()
    launches: bool = False  # with its operands pinned, and room made for its workspace
    records: bool = False  # its call goes on the tape
    watches: bool = False  # its autograd node saves something that is dropped
    checks_size: bool = False
    link: Defer | RunTiled | None = None  # its part in a chain

    @property
    def has_work(self) -> bool:
        return bool(self.before or self.launches or self.watches or self.checks_size)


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
    idle_from: int  # the position from which there is nothing left to do

    @functools.cached_property
    def records(self) -> bool:
        return any(instruction.records or instruction.link for instruction in self.table)

    @functools.cached_property
    def has_actions(self) -> bool:
        return any(instruction.before or instruction.link for instruction in self.table)

    def is_in_update(self, position: int) -> bool:
        return self.training_from < self.update_from <= position < len(self.guards)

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
    weights, checks = _size_checks(trace, [trace.operators[index] for index in required])
    trace, links = plan.chained(trace), plan.chains.links if plan.chains else {}
    operators = [trace.operators[index] for index in required]

    before: defaultdict[int, list[Action]] = defaultdict(list)
    for index, action in _actions(trace, anchors, places, plan):
        position, extra = places[index] if index < len(places) else (len(required), 0)
        before[position + bool(extra)].append(action)
    in_backward = [guards[index].in_backward for index in required] + [False]
    drops = (at for at, some in before.items() if any(isinstance(a, Drop) for a in some))
    last_drop = max((at for at in drops if in_backward[at]), default=0)
    for position in range(last_drop):
        if in_backward[position + 1] and not in_backward[position]:
            before[position].append(CheckHolders())
    named = frozenset(a.place for some in before.values() for a in some if isinstance(a, Transfer))
    rewritten = plan.recomputation
    recorded = _needed_on_tape(trace, rewritten) if rewritten else set()
    dropped = {f.storage for some in rewritten.drops.values() for f in some} if rewritten else set()
    recorded |= plan.chains.recorded if plan.chains else frozenset()

    table, mode = [], None
    intern = functools.cache(Instruction)
    for position, (index, operator) in enumerate(zip(required, operators, strict=True)):
        guard, records = guards[index], index in recorded
        needs_room = operator.tiled or operator.workspace_bytes >= _NOTICEABLE_WORKSPACE_BYTES
        link = links.get(index)
        launches = bool(link or records or needs_room or (position, 0) in named)
        watches = not dropped.isdisjoint(operator.saves)
        flags = launches, records, watches, position in checks
        actions = tuple(before.get(position, ()))
        # By its names alone, a pass that trains would be taken for one more that evaluates.
        evaluates = operator.phase <= Phase.FORWARD and not guard.with_grad
        is_plain = not (actions or any(flags) or evaluates) and guard[1:] == mode
        has_blocks = bool(operator.reads or operator.writes)
        table.append(intern(guard.name, is_plain, has_blocks, guard, actions, *flags, link))
        mode = guard[1:]
    table.append(Instruction("", False, False, Guard("", False, False), tuple(before[len(table)])))

    idle_from = max((at + 1 for at, entry in enumerate(table) if entry.has_work), default=0)
    if any(operator.tiled for operator in operators):  # a closure may be called once more
        idle_from = len(table)
    if idle_from < len(table):  # there the executor sees whether it can stop intercepting
        table[idle_from] = table[idle_from]._replace(is_plain=False)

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
        idle_from,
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
        for drop in rewritten.drops.get(layer, ()):
            output = trace.operators[drop.operator].results.index(drop.storage)
            yield index, Drop(places[drop.operator][0], output)
        for transfer in transfers.get(layer, ()):
            yield index, transfer
        if recompute := rewritten.recomputes.get(layer):
            yield index, Recompute(places[recompute.operator][0], recompute.consumes)


def _needed_on_tape(trace: Trace, plan: Recomputation) -> set[int]:
    """The operators that are recomputed, and the makers of those inputs that do not last.

    Any other input is a root, which the tape holds for no longer than the program does.
    """
    writers = defaultdict(list)
    for index, operator in enumerate(trace.operators):
        for storage in operator.writes:
            writers[storage].append(index)

    def end(storage: int) -> int:
        last = trace.storages[storage].last_index
        return len(trace.operators) if last is None else last

    # For each needed operator: until when something that comes from it keeps its call alive.
    until = {recompute.operator: 0 for recompute in plan.recomputes.values()}
    until |= {drop.operator: 0 for some in plan.drops.values() for drop in some}
    for index in sorted(plan.recorded, reverse=True):
        if index in until:
            operator = trace.operators[index]
            last = max([until[index], *map(end, operator.results)])
            for storage in (*operator.reads, *operator.writes):
                earlier = bisect.bisect_left(writers[storage], index)
                maker = writers[storage][earlier - 1] if earlier else None
                lasts = earlier == len(writers[storage]) and end(storage) >= last
                if maker is not None and maker in plan.recorded and (maker in until or not lasts):
                    until[maker] = max(until.get(maker, 0), last)
    return set(until)


def _size_checks(trace: Trace, operators: Sequence[Operator]) -> tuple[list[int], set[int]]:
    """Each operator's weight, and the positions to check."""
    totals: defaultdict[object, int] = defaultdict(int)
    firsts: dict[object, int] = {}
    for position, operator in enumerate(operators):
        if operator.elements and operator.phase is not Phase.UPDATE:
            firsts.setdefault(operator.result_layouts, position)
            size_bytes = sum(trace.storages[index].size_bytes for index in operator.writes)
            totals[operator.result_layouts] += size_bytes
    heaviest = heapq.nlargest(_SIZE_CHECKS, totals, key=totals.__getitem__)
    weights = [totals.get(op.result_layouts, 0) if op.elements else 0 for op in operators]
    return weights, {firsts[layouts] for layouts in heaviest}
