"""Chooses when bytes move. They leave once they are idle, and return in time for their use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.graph import LayeredGraph
from snugfit.plan.records import Machine, Move, Plan

# Reads start as if the drive were this many times slower, and this much earlier still.
_CAUTION = 3.0
_LATENCY_SECONDS = 0.005

# A read starts at most this many layers early, which keeps planning time linear.
_HORIZON_LAYERS = 2000


def schedule(graph: LayeredGraph, machine: Machine, leaving_bytes: Sequence[int]) -> Plan:
    """Times the moves that take `leaving_bytes` out of memory in each of the graph's stretches."""
    layers = graph.layers
    moving = [pair for pair in zip(graph.stretches, leaving_bytes, strict=True) if pair[1]]
    change = np.zeros(layers + 1, dtype=np.int64)
    for stretch, amount in moving:
        for start, stop in graph.windows(stretch.start, stretch.stop):
            change[start] += amount
            change[stop] -= amount
    room = np.tile(machine.room_bytes - graph.load_bytes + np.cumsum(change[:layers]), 2)
    both_steps = room.reshape(2, layers)

    splits = [Move(stretch.start, stretch.storage, 0, amount) for stretch, amount in moving]
    returning = [(stretch, amount) for stretch, amount in moving if stretch.needed_again]
    returning.sort(key=lambda pair: pair[0].stop % layers)
    reads = [(stretch.stop % layers, amount) for stretch, amount in returning]

    merges = []
    for (stretch, amount), lead in zip(returning, _leads(graph, machine, reads), strict=True):
        first = max(stretch.start + 1, stretch.stop - lead)
        returned = 0
        for layer, back in _returns(room[first : stretch.stop], amount, machine.frame_bytes):
            merges.append(Move((first + layer) % layers, stretch.storage, returned, back))
            for start, stop in graph.windows(first + layer, stretch.stop):
                both_steps[:, start:stop] -= back - returned
            returned = back

    return Plan(
        splits=tuple(sorted(splits, key=lambda move: move.layer)),
        merges=tuple(sorted(merges, key=lambda move: move.layer)),
    )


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
        deadline -= _CAUTION * amount / machine.read_bytes_per_second
        start_seconds.append(deadline)
    starts = np.searchsorted(clock, start_seconds[::-1], side="right") - 1
    return [
        min(graph.layers + layer - start, _HORIZON_LAYERS)
        for (layer, _), start in zip(reads, starts.tolist(), strict=True)
    ]
