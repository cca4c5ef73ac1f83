"""Where a step's bytes are, operator by operator, when the simulator plays its plan."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.plan.passes.costs import unchanging_storages
from snugfit.plan.records import Machine, Plan, Recomputation, TracedStep
from snugfit.plan.simulator import Simulation, simulate
from snugfit.trace.records import Storage, Trace


class Holdings(NamedTuple):
    """The step's bytes at one moment, by where they are. The first two kinds are resident."""

    kept_bytes: int
    workspace_bytes: int
    reread_bytes: int  # unchanging, so they left with no write
    swapped_bytes: int
    dropped_bytes: int  # to be recomputed

    @property
    def resident_bytes(self) -> int:
        return self.kept_bytes + self.workspace_bytes


class Moment(NamedTuple):
    """One run of an operator. Times are seconds since the step began."""

    name: str
    operator_index: int  # of the step's own operator that this is, or recomputes
    is_recomputed: bool
    is_tiled: bool
    issued_at: float
    started_at: float  # later, if it waits for a transfer
    seconds: float
    holdings: Holdings


class Transfer(NamedTuple):
    storage: int
    size_bytes: int
    leaves: bool
    is_unchanging: bool
    started_at: float
    seconds: float


@dataclass(frozen=True, slots=True)
class Timeline:
    moments: Sequence[Moment]
    transfers: Sequence[Transfer]
    simulation: Simulation


class _Span(NamedTuple):
    first: int
    last: int
    size_bytes: int


def play_through(step: TracedStep) -> Timeline:
    trace, plan = step.recording.to_trace()[0], step.plan or Plan()
    log = _Log(plan.chained(trace), plan, step.machine)
    simulation = simulate(trace, plan, step.machine, log)
    origin = log.moments[0].issued_at if log.moments else 0.0
    for index, moment in enumerate(log.moments):
        issued_at, started_at = moment.issued_at - origin, moment.started_at - origin
        log.moments[index] = moment._replace(issued_at=issued_at, started_at=started_at)
    transfers = [t._replace(started_at=max(t.started_at - origin, 0.0)) for t in log.transfers]
    return Timeline(log.moments, transfers, simulation)


class _Log:
    """An `Observer`."""

    def __init__(self, own: Trace, plan: Plan, machine: Machine) -> None:
        self.moments: list[Moment] = []
        self.transfers: list[Transfer] = []
        self._machine, self._rewritten = machine, plan.recomputation
        self._trace = trace = self._rewritten.trace if self._rewritten else own
        count = len(trace.operators)
        self._unchanging = unchanging_storages(trace)
        self._live_bytes = _by_layer((_span(storage, count) for storage in trace.storages), count)
        self._dropped_bytes = _by_layer(
            _gaps(own, self._rewritten) if self._rewritten else (), count
        )

    def note_layer(
        self, issued_at: float, ready_at: float, resident_bytes: int, absent_bytes: Sequence[int]
    ) -> None:
        layer, rewritten = len(self.moments), self._rewritten
        operator = self._trace.operators[layer]
        # What is too large for the room runs in tiles, or pushes the rest out.
        room_bytes, workspace_bytes = self._machine.room_bytes, operator.workspace_bytes
        if operator.tileable:
            workspace_bytes = min(workspace_bytes, max(room_bytes - resident_bytes, 0))
        workspace_bytes = min(workspace_bytes, room_bytes)
        kept_bytes = min(resident_bytes, room_bytes - workspace_bytes)
        reread_bytes = sum(map(absent_bytes.__getitem__, self._unchanging))
        swapped_bytes = max(self._live_bytes[layer] - kept_bytes - reread_bytes, 0)
        holdings = Holdings(
            kept_bytes, workspace_bytes, reread_bytes, swapped_bytes, self._dropped_bytes[layer]
        )
        recompute = rewritten.recomputes.get(layer) if rewritten else None
        index = (
            recompute.operator
            if recompute
            else rewritten.step_layers[layer]
            if rewritten
            else layer
        )
        times = issued_at, ready_at, operator.seconds
        self.moments.append(
            Moment(operator.name, index, recompute is not None, operator.tiled, *times, holdings)
        )

    def note_move(self, storage: int, size_bytes: int, done_at: float, *, leaves: bool) -> None:
        machine, is_unchanging = self._machine, storage in self._unchanging
        speed = machine.write_bytes_per_second if leaves else machine.read_bytes_per_second
        seconds = size_bytes / speed
        self.transfers.append(
            Transfer(storage, size_bytes, leaves, is_unchanging, done_at - seconds, seconds)
        )


def _span(storage: Storage, count: int) -> _Span:
    last = count - 1 if storage.last_index is None else storage.last_index
    return _Span(storage.first_index or 0, last, storage.size_bytes)


def _gaps(own: Trace, rewritten: Recomputation) -> Iterator[_Span]:
    """The layers of the rewritten step in which the program holds a storage that has no bytes."""
    count = len(rewritten.trace.operators)
    places = [layer for layer in range(count) if layer not in rewritten.recomputes]
    lives = defaultdict(list)
    for life, home in zip(rewritten.trace.storages, rewritten.step_storages, strict=True):
        if home is not None:
            lives[home].append(_span(life, count))
    for home, spans in lives.items():
        spans.sort()
        end = places[_span(own.storages[home], len(places)).last] + 1
        for span, back in zip(spans, [*(span.first for span in spans[1:]), end], strict=True):
            if span.last + 1 < back:
                yield _Span(span.last + 1, back - 1, span.size_bytes)


def _by_layer(spans: Iterable[_Span], count: int) -> list[int]:
    changes = [0] * (count + 1)
    for first, last, size_bytes in spans:
        changes[first] += size_bytes
        changes[last + 1] -= size_bytes
    return list(itertools.accumulate(changes))
