"""The Layered Graph Model of a step.

There is one layer per operator, and its nodes are the storages that are live there. An edge carries
a storage's bytes to the next layer, in memory or through the drive. Only where a storage is idle is
there a choice, so the graph keeps each layer's total and the idle intervals of each storage.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.trace.records import Storage, Trace

Window = tuple[int, int]  # the layers from the first up to, but not including, the second


@dataclass(frozen=True, slots=True)
class IdleInterval:
    """Layers in which a storage is live but unused. A `stop` past the end is in the next step."""

    storage: int
    size_bytes: int
    start: int
    stop: int
    needed_again: bool
    # Intervals with no write between them share a version: one copy on the drive serves them all.
    # None if the storage never changes, so that its copy is written only once in the whole run.
    version: int | None


@dataclass(frozen=True)
class LayeredGraph:
    load_bytes: NDArray[np.int64]  # of each layer, with every edge in memory
    added_bytes: NDArray[np.int64]  # the part of that which its operator brings
    start_seconds: NDArray[np.float64]  # of each layer in two consecutive steps, then their end
    intervals: tuple[IdleInterval, ...]

    @property
    def layers(self) -> int:
        return len(self.load_bytes)

    def windows(self, start: int, stop: int) -> list[Window]:
        """Folds layers that run into the next step back onto this one."""
        layers = self.layers
        if stop <= layers:
            return [(start, stop)] if start < stop else []
        folded = [(start, min(stop, layers)), (max(start - layers, 0), stop - layers)]
        return [(first, last) for first, last in folded if first < last]


def build_graph(trace: Trace) -> LayeredGraph:
    layers = len(trace.operators)
    uses: list[dict[int, bool]] = [{} for _ in trace.storages]  # by layer: whether it writes
    for layer, operator in enumerate(trace.operators):
        for index in operator.reads:
            uses[index][layer] = False
        for index in operator.writes:
            uses[index][layer] = True

    change = [0] * (layers + 1)
    added = [operator.workspace_bytes for operator in trace.operators]
    intervals: list[IdleInterval] = []
    for index, storage in enumerate(trace.storages):
        change[storage.first_index or 0] += storage.size_bytes
        change[layers if storage.last_index is None else storage.last_index + 1] -= (
            storage.size_bytes
        )
        if storage.first_index is not None:
            added[storage.first_index] += storage.size_bytes
        found = _intervals(index, storage, uses[index], layers)
        intervals.extend(interval for interval in found if interval.start < interval.stop)

    workspace = [operator.workspace_bytes for operator in trace.operators]
    seconds = [operator.seconds for operator in trace.operators]
    return LayeredGraph(
        load_bytes=np.cumsum(change[:layers], dtype=np.int64) + np.array(workspace, dtype=np.int64),
        added_bytes=np.array(added, dtype=np.int64),
        start_seconds=np.cumsum([0.0, *seconds, *seconds]),
        intervals=tuple(intervals),
    )


def _intervals(
    index: int, storage: Storage, uses: dict[int, bool], layers: int
) -> Iterator[IdleInterval]:
    def version(written_at: int) -> int:
        return index * (layers + 1) + written_at + 1

    writes = [layer for layer, is_write in uses.items() if is_write]
    current: int | None
    if storage.persistent:  # it enters the step as the last one left it
        current = version(writes[-1]) if writes else version(-1) if storage.changing else None
        start = None
    else:
        current = version(-1)
        start = storage.first_index or 0

    for layer, is_write in uses.items():
        if start is not None:
            yield IdleInterval(index, storage.size_bytes, start, layer, True, current)
        start = layer + 1
        if is_write:
            current = version(layer)

    if storage.persistent and uses:
        yield IdleInterval(index, storage.size_bytes, start or 0, layers + min(uses), True, current)
    else:
        stop = layers if storage.last_index is None else storage.last_index + 1
        yield IdleInterval(index, storage.size_bytes, start or 0, stop, False, current)
