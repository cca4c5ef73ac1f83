"""Chooses when bytes move. They leave as soon as they are idle, and return in time for their use."""

from collections.abc import Sequence

import numpy as np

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
    room = machine.room_bytes - graph.load_bytes + np.cumsum(change[:layers])

    splits = [Move(stretch.start, stretch.storage, 0, amount) for stretch, amount in moving]
    returning = [(stretch, amount) for stretch, amount in moving if stretch.needed_again]
    returning.sort(key=lambda pair: pair[0].stop % layers)
    reads = [(stretch.stop % layers, amount) for stretch, amount in returning]

    merges = []
    for (stretch, amount), lead in zip(returning, _leads(graph, machine, reads), strict=True):
        span = np.arange(max(stretch.start + 1, stretch.stop - lead), stretch.stop) % layers
        # What can be back in each layer of the span, and stay until it is used.
        fits = np.minimum.accumulate(room[span][::-1])[::-1].clip(0, amount)
        back = np.where(fits == amount, amount, fits // machine.frame_bytes * machine.frame_bytes)
        room[span] -= back
        returned = 0
        for step in np.flatnonzero(np.diff(back, prepend=0)):
            merges.append(Move(int(span[step]), stretch.storage, returned, int(back[step])))
            returned = int(back[step])
        if returned < amount:
            merges.append(Move(stretch.stop % layers, stretch.storage, returned, amount))

    return Plan(
        splits=tuple(sorted(splits, key=lambda move: move.layer)),
        merges=tuple(sorted(merges, key=lambda move: move.layer)),
    )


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
