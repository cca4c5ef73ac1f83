"""The Layered Graph Model of a step.

There is one layer per operator, and its nodes are the storages that are live there. An edge carries
a storage's bytes to the next layer, in memory or through the drive. Only where a storage is idle is
there a choice, so the graph keeps each layer's total and the idle intervals of each storage.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.trace.records import Trace

Column = NDArray[np.int64]
Window = tuple[int, int]  # the layers from the first up to, but not including, the second

UNCHANGING = -1  # a version


class IdleInterval(NamedTuple):
    """Layers in which a storage is live but unused. A `stop` past the end is in the next step."""

    storage: int
    size_bytes: int
    start: int
    stop: int
    needed_again: bool
    # Intervals with no write between them share a version: one copy on the drive serves them all.
    # `UNCHANGING` if the storage never changes, so that its copy is written only once in the run.
    version: int


class IdleIntervals(NamedTuple):
    """A column for each field of `IdleInterval`."""

    storage: Column
    size_bytes: Column
    start: Column
    stop: Column
    needed_again: NDArray[np.bool_]
    version: Column

    def rows(self, which: Column | slice = slice(None)) -> list[IdleInterval]:
        columns = (column[which].tolist() for column in self)
        return list(map(IdleInterval._make, zip(*columns, strict=True)))


class Windows(NamedTuple):
    """Intervals within one step. One that runs into the next step is folded into two windows."""

    owner: Column
    start: Column
    stop: Column

    def total(self, amounts: Column, layers: int) -> Column:
        """For each layer, the sum of the amounts of the owners that have a window there."""
        return _totals(self.start, self.stop, amounts[self.owner], layers)


@dataclass(frozen=True)
class LayeredGraph:
    load_bytes: Column  # of each layer, with every edge in memory
    added_bytes: Column  # the part of that which its operator brings
    start_seconds: NDArray[np.float64]  # of each layer in two consecutive steps, then their end
    intervals: IdleIntervals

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

    def all_windows(self) -> Windows:
        """Of every interval, which is their owner."""
        layers, intervals = self.layers, self.intervals
        start = np.concatenate([intervals.start, np.zeros_like(intervals.start)])
        stop = np.concatenate([np.minimum(intervals.stop, layers), intervals.stop - layers])
        found = np.flatnonzero(start < stop)
        return Windows(found % max(len(intervals.start), 1), start[found], stop[found])


def column(numbers: Iterable[int]) -> Column:
    return np.fromiter(numbers, np.int64)


def lifetimes(trace: Trace) -> tuple[Column, Column, Column]:
    """Each storage's bytes, first index and last index. Those outside the step are just outside."""
    storages, count = trace.storages, len(trace.operators)
    return (
        column([s.size_bytes for s in storages]),
        column([-1 if s.first_index is None else s.first_index for s in storages]),
        column([count if s.last_index is None else s.last_index for s in storages]),
    )


def build_graph(trace: Trace) -> LayeredGraph:
    layers = len(trace.operators)
    sizes, firsts, lasts = lifetimes(trace)
    workspace = column([operator.workspace_bytes for operator in trace.operators])
    live = _totals(np.maximum(firsts, 0), np.minimum(lasts + 1, layers), sizes, layers)
    born = _totals(np.maximum(firsts, 0), firsts + 1, sizes, layers)
    seconds = np.array([operator.seconds for operator in trace.operators], np.float64)
    clock = np.cumsum(np.concatenate([[0.0], seconds, seconds]))
    intervals = _idle_intervals(trace, sizes, firsts, lasts)
    return LayeredGraph(live + workspace, born + workspace, clock, intervals)


def _totals(start: Column, stop: Column, amounts: Column, layers: int) -> Column:
    change = np.zeros(layers + 1, np.int64)
    np.add.at(change, start, amounts)
    np.subtract.at(change, stop, amounts)
    return np.cumsum(change[:layers])


def _idle_intervals(trace: Trace, sizes: Column, firsts: Column, lasts: Column) -> IdleIntervals:
    """One starts at a storage's first layer, and one after each of its uses."""
    layers = len(trace.operators)

    def keys(storages_by_layer: list[tuple[int, ...]]) -> Column:
        at = np.repeat(np.arange(layers), column(map(len, storages_by_layer)))
        return column(chain.from_iterable(storages_by_layer)) * (layers + 1) + at + 1

    # A row for each storage's beginning, then one for each of its uses, in order.
    beginnings = np.arange(len(sizes)) * (layers + 1)
    writes = keys([operator.writes for operator in trace.operators])
    rows = np.concatenate([beginnings, writes, keys([op.reads for op in trace.operators])])
    rows.sort()
    rows = rows[np.diff(rows, prepend=-1) > 0]
    storage, after_use = np.divmod(rows, layers + 1)
    heads = np.flatnonzero(after_use == 0)
    tails = np.append(heads[1:], len(rows))[: len(heads)] - 1

    start = after_use.copy()
    start[heads] = np.maximum(firsts, 0)
    stop = np.roll(after_use, -1) - 1
    stop[tails] = np.minimum(lasts + 1, layers)
    needed_again = np.ones(len(rows), np.bool_)
    needed_again[tails] = False
    version = np.zeros(len(rows), np.int64)
    for changes in (heads, rows.searchsorted(writes)):
        version[changes] = changes
    version = np.maximum.accumulate(version)

    # A persistent storage enters the step as the last one left it, so its ends are one interval.
    persistent = (firsts < 0) & (lasts == layers)
    changing = np.array([storage.changing for storage in trace.storages], np.bool_)
    unchanging = persistent & ~changing & (version[tails] == heads)
    entering = np.where(persistent, version[tails], heads)
    version = np.where(version == heads[storage], entering[storage], version)
    version[unchanging[storage]] = UNCHANGING
    is_joined = persistent & (heads < tails)
    heads, tails = heads[is_joined], tails[is_joined]
    stop[tails], needed_again[tails] = layers + stop[heads], True
    stop[heads] = 0

    found = np.flatnonzero(start < stop)
    storage = storage[found]
    return IdleIntervals(
        storage, sizes[storage], start[found], stop[found], needed_again[found], version[found]
    )
