"""Chooses when bytes move. They leave once they are idle, and return in time for their use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.graph import IdleInterval, LayeredGraph
from snugfit.plan.records import Machine, Move, Plan

# Reads start as if the drive were this many times slower, and this much earlier still.
_READ_SAFETY_FACTOR = 3.0
_LATENCY_SECONDS = 0.005

# A read starts at most this many layers early, which keeps planning time linear.
_HORIZON_LAYERS = 2000


def schedule(graph: LayeredGraph, machine: Machine, leaving_bytes: Sequence[int]) -> Plan:
    """Times the moves that take `leaving_bytes` out of memory in each of the graph's intervals."""
    layers = graph.layers
    moving = {s: amount for s, amount in zip(graph.intervals, leaving_bytes, strict=True) if amount}
    room = _Room(graph, machine.room_bytes, moving)
    for interval in moving if machine.gpu else ():
        moving[interval] = room.allow_for_copies(interval, moving[interval])

    # On a GPU, whole evictions go first: they make room for the copies that partial ones need.
    leaving = sorted(moving, key=lambda s: bool(machine.gpu) and moving[s] < s.size_bytes)
    splits = [Move(interval.start, interval.storage, 0, moving[interval]) for interval in leaving]
    returning = sorted((s for s in moving if s.needed_again), key=lambda s: s.stop % layers)
    reads = [(interval.stop % layers, moving[interval]) for interval in returning]

    merges = []
    for interval, lead in zip(returning, _leads(graph, machine, reads), strict=True):
        first, amount = max(interval.start + 1, interval.stop - lead), moving[interval]
        if machine.gpu:
            returns = [(room.take_back_at_once(interval, first, amount), amount)]
        else:
            returns = _returns(room.left[first : interval.stop], amount, machine.frame_bytes)
        returned = 0
        for layer, back in returns:
            merges.append(Move((first + layer) % layers, interval.storage, returned, back))
            room.take(first + layer, interval.stop, back - returned)
            returned = back

    return Plan(
        splits=tuple(sorted(splits, key=lambda move: move.layer)),
        merges=tuple(sorted(merges, key=lambda move: move.layer)),
    )


class _Room:
    """The free bytes in each layer of two consecutive steps.

    A GPU's copies come before a layer, so they can also use what its operator will take.
    """

    def __init__(
        self, graph: LayeredGraph, room_bytes: int, moving: dict[IdleInterval, int]
    ) -> None:
        change = np.zeros(graph.layers + 1, dtype=np.int64)
        for interval, amount in moving.items():
            for start, stop in graph.windows(interval.start, interval.stop):
                change[start] += amount
                change[stop] -= amount
        self.left = np.tile(room_bytes - graph.load_bytes + np.cumsum(change[:-1]), 2)
        self._graph, self._both_steps = graph, self.left.reshape(2, -1)
        self._added = np.tile(graph.added_bytes, 2)
        self._copies = np.zeros(graph.layers, dtype=np.int64)  # the room kept for them

    def take(self, start: int, stop: int, size_bytes: int) -> None:
        for first, last in self._graph.windows(start, stop):
            self._both_steps[:, first:last] -= size_bytes

    def allow_for_copies(self, interval: IdleInterval, amount: int) -> int:
        """Keeps room to cut a storage and to join it. Where there is none, all of it leaves."""
        kept_bytes = interval.size_bytes - amount
        copies = [(interval.start, interval.size_bytes)]
        copies += [(interval.stop, kept_bytes)] * interval.needed_again
        if kept_bytes and all(size <= self._spare(layer) for layer, size in copies):
            for layer, size_bytes in copies:
                self._keep(layer, size_bytes)
            return amount
        self.take(interval.start, interval.stop, -kept_bytes)
        return interval.size_bytes

    def take_back_at_once(self, interval: IdleInterval, first: int, amount: int) -> int:
        """How long after `first` all of it can return, and be joined with what has stayed."""
        lasting = np.minimum.accumulate(self.left[first : interval.stop][::-1])[::-1]
        soonest = first + int(lasting.searchsorted(amount))
        kept_bytes = interval.size_bytes - amount
        for layer in range(soonest, interval.stop) if kept_bytes else ():
            if interval.size_bytes <= self._spare(layer):
                self._keep(layer, kept_bytes)
                return layer - first
        return (interval.stop if kept_bytes else soonest) - first

    def _spare(self, layer: int) -> int:
        """For one more copy before this layer."""
        return int(self.left[layer]) + self._unused(layer)

    def _unused(self, layer: int) -> int:
        return max(int(self._added[layer] - self._copies[layer % self._graph.layers]), 0)

    def _keep(self, layer: int, size_bytes: int) -> None:
        self.take(layer, layer + 1, max(size_bytes - self._unused(layer), 0))
        self._copies[layer % self._graph.layers] += size_bytes


def _returns(room: NDArray[np.int64], size_bytes: int, frame_bytes: int) -> list[tuple[int, int]]:
    """Each layer from which more can be back to the end of `room`, and how much in all."""
    if room.min(initial=size_bytes) >= size_bytes:
        return [(0, size_bytes)]
    lasting = np.minimum.accumulate(room[::-1])[::-1]
    totals = [*range(frame_bytes, size_bytes, frame_bytes), size_bytes]
    return list(dict(zip(lasting.searchsorted(totals).tolist(), totals, strict=True)).items())


def _leads(graph: LayeredGraph, machine: Machine, reads: Sequence[tuple[int, int]]) -> list[int]:
    """How many layers early each read (layer, bytes) must start, given those queued behind it."""
    clock = graph.start_seconds
    start_seconds = []
    deadline = float("inf")
    for layer, amount in reversed(reads):
        deadline = min(deadline, clock[graph.layers + layer] - _LATENCY_SECONDS)
        deadline -= _READ_SAFETY_FACTOR * amount / machine.read_bytes_per_second
        start_seconds.append(deadline)
    starts = np.searchsorted(clock, start_seconds[::-1], side="right") - 1
    return [
        min(graph.layers + layer - start, _HORIZON_LAYERS)
        for (layer, _), start in zip(reads, starts.tolist(), strict=True)
    ]
