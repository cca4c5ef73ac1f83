"""Chooses when bytes move. They leave once they are idle, and return in time for their use."""

from operator import attrgetter

import numpy as np

from snugfit.plan.graph import Column, IdleInterval, LayeredGraph
from snugfit.plan.records import Machine, Move, Plan

# Reads start as if the drive were this many times slower, and this much earlier still.
_READ_SAFETY_FACTOR = 3.0
_LATENCY_SECONDS = 0.005

# A read starts at most this many layers early, which keeps planning time linear.
_HORIZON_LAYERS = 2000


def schedule(graph: LayeredGraph, machine: Machine, leaving_bytes: Column) -> Plan:
    """Times the moves that take `leaving_bytes` out of memory in each of the graph's intervals."""
    layers, intervals = graph.layers, graph.intervals
    room = _Room(graph, machine.room_bytes, leaving_bytes)
    moving = np.flatnonzero(leaving_bytes)
    if machine.gpu:
        leaving_bytes = leaving_bytes.copy()
        for index, interval in zip(moving, intervals.rows(moving), strict=True):
            leaving_bytes[index] = room.allow_for_copies(interval, int(leaving_bytes[index]))

    # On a GPU, whole evictions go first, to make room for the copies that partial ones need.
    is_late = (leaving_bytes < intervals.size_bytes) & bool(machine.gpu)
    leaving = moving[np.lexsort((is_late[moving], intervals.start[moving]))]
    columns = intervals.start[leaving], intervals.storage[leaving], leaving_bytes[leaving]
    splits = tuple(
        Move(layer, storage, 0, amount)
        for layer, storage, amount in zip(*(column.data for column in columns), strict=True)
    )

    returning = moving[intervals.needed_again[moving]]
    returning = returning[np.argsort(intervals.stop[returning] % layers, kind="stable")]
    storages, stops = intervals.storage[returning], intervals.stop[returning]
    amounts = leaving_bytes[returning]
    leads = _leads(graph, machine, stops % layers, amounts)
    firsts = np.maximum(intervals.start[returning] + 1, stops - leads)
    rows = iter(intervals.rows(returning) if machine.gpu else ())
    merges = []
    for storage, first, stop, amount in zip(
        storages.data, firsts.data, stops.data, amounts.data, strict=True
    ):
        if machine.gpu:
            returns = [(room.take_back_at_once(next(rows), first, amount), amount)]
        else:
            returns = _returns(room.left(first, stop), amount, machine.frame_bytes)
        returned = 0
        for delay, back in returns:
            merges.append(Move((first + delay) % layers, storage, returned, back))
            room.take(first + delay, stop, back - returned)
            returned = back
    merges.sort(key=attrgetter("layer"))
    return Plan(splits, tuple(merges))


class _Room:
    """The free bytes in each layer. A layer past the last is in the next step.

    A GPU's copies come before a layer, so they can also use what its operator will take.
    """

    def __init__(self, graph: LayeredGraph, room_bytes: int, leaving_bytes: Column) -> None:
        self._graph, self._layers = graph, graph.layers
        freed_bytes = graph.all_windows().total(leaving_bytes, graph.layers)
        self._left = room_bytes - graph.load_bytes + freed_bytes
        self._copies = np.zeros(graph.layers, dtype=np.int64)  # the room kept for them

    def left(self, start: int, stop: int) -> Column:
        if stop <= self._layers:
            return self._left[start:stop]
        parts = [self._left[first:last] for first, last in self._graph.windows(start, stop)]
        return np.concatenate([self._left[:0], *parts])

    def take(self, start: int, stop: int, size_bytes: int) -> None:
        for first, last in self._graph.windows(start, stop):
            self._left[first:last] -= size_bytes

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
        lasting = np.minimum.accumulate(self.left(first, interval.stop)[::-1])[::-1]
        soonest = first + int(lasting.searchsorted(amount))
        kept_bytes = interval.size_bytes - amount
        for layer in range(soonest, interval.stop) if kept_bytes else ():
            if interval.size_bytes <= self._spare(layer):
                self._keep(layer, kept_bytes)
                return layer - first
        return (interval.stop if kept_bytes else soonest) - first

    def _spare(self, layer: int) -> int:
        """For one more copy before this layer."""
        return int(self._left[layer % self._layers]) + self._unused(layer)

    def _unused(self, layer: int) -> int:
        layer %= self._layers
        return max(int(self._graph.added_bytes[layer] - self._copies[layer]), 0)

    def _keep(self, layer: int, size_bytes: int) -> None:
        self.take(layer, layer + 1, max(size_bytes - self._unused(layer), 0))
        self._copies[layer % self._layers] += size_bytes


def _returns(room: Column, size_bytes: int, frame_bytes: int) -> list[tuple[int, int]]:
    """Each layer from which more can be back to the end of `room`, and how much in all."""
    returns: list[tuple[int, int]] = []
    delay = len(room)
    # Going back from the use, each layer that is short holds back the frames that it cannot take.
    while size_bytes > 0:
        is_short = room[:delay][::-1] < size_bytes
        back = int(is_short.argmax()) if delay else 0
        if not (delay and is_short[back]):
            return [(0, size_bytes), *reversed(returns)]
        delay -= back
        returns.append((delay, size_bytes))
        size_bytes = room.item(delay - 1) // frame_bytes * frame_bytes
    return returns[::-1]


def _leads(graph: LayeredGraph, machine: Machine, layers: Column, amounts: Column) -> Column:
    """How many layers early each read must start, given those that are queued behind it."""
    clock = graph.start_seconds
    seconds = _READ_SAFETY_FACTOR * amounts / machine.read_bytes_per_second
    ends = np.cumsum(seconds)  # if they ran back to back from time 0
    slack = clock[graph.layers + layers] - _LATENCY_SECONDS - ends
    start_seconds = np.minimum.accumulate(slack[::-1])[::-1] + ends - seconds
    starts = np.searchsorted(clock, start_seconds, side="right") - 1
    leads: Column = np.minimum(graph.layers + layers - starts, _HORIZON_LAYERS)
    return leads
