"""What a step takes with nothing dropped, and what recomputing each of its operators would take."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from snugfit.plan.graph import Column, column, lifetimes
from snugfit.plan.passes.lineage import Lineage
from snugfit.trace.records import Operator, Trace
from snugfit.units import MIB

# Besides its kernel, a recomputation rebuilds its arguments. It also protects and moves frames,
# except on a GPU, where the trace has a price for copying.
_CALL_SECONDS = 100e-6
_SECONDS_PER_BYTE = 30e-6 / MIB


@dataclass(frozen=True)
class Loads:
    """The bytes that must be resident at each operator if nothing is written.

    An unchanging storage can be evicted with no write, so it counts only while it is in use.
    """

    before: Column
    during: Column
    unchanging: frozenset[int]
    full_peak_bytes: int  # with nothing evicted
    state_bytes: int  # of the other storages that are carried from step to step

    @property
    def peak_bytes(self) -> int:
        return int(self.during.max(initial=0))


def need_bytes(trace: Trace, operator: Operator) -> int:
    """The room in which the operator alone runs whole."""
    storages = {*operator.reads, *operator.writes}
    return operator.workspace_bytes + sum(trace.storages[index].size_bytes for index in storages)


def unchanging_storages(trace: Trace) -> frozenset[int]:
    carried = {i for i, s in enumerate(trace.storages) if s.persistent and not s.changing}
    return frozenset(carried.difference(chain.from_iterable(op.writes for op in trace.operators)))


def measure_loads(trace: Trace, kept_until: Mapping[int, int] | None = None) -> Loads:
    """`kept_until` gives some storages a later last index."""
    operators, storages, count = trace.operators, trace.storages, len(trace.operators)
    unchanging = unchanging_storages(trace)
    sizes, firsts, lasts = lifetimes(trace)
    if kept_until:
        lasts[list(kept_until)] = list(kept_until.values())
    born, freed = np.zeros((2, count + 2), np.int64)
    np.add.at(born, firsts + 1, sizes)
    np.add.at(freed, lasts + 1, sizes)
    before = np.cumsum(born - freed)[:count]
    during = before + born[1:-1] + column([op.workspace_bytes for op in operators])
    full_peak_bytes = int(during.max(initial=0))

    idle_bytes = int(sizes[list(unchanging)].sum())
    used_bytes = [0] * count
    for index, operator in enumerate(operators if unchanging else ()):
        for storage in () if operator.tiled else unchanging.intersection(operator.reads):
            used_bytes[index] += storages[storage].size_bytes
    during += column(used_bytes)
    state_bytes = int(sizes[(firsts < 0) & (lasts == count)].sum()) - idle_bytes
    return Loads(before - idle_bytes, during - idle_bytes, unchanging, full_peak_bytes, state_bytes)


def recompute_seconds(trace: Trace, lineage: Lineage) -> list[float]:
    """By operator. One timing is noisy, so those with the same name and layouts share a median."""
    seconds = [0.0] * len(trace.operators)
    seconds_per_byte = 0 if trace.restore_seconds_per_byte else _SECONDS_PER_BYTE
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for index, made in enumerate(lineage.outputs):
        if made:
            operator = trace.operators[index]
            own = operator.seconds if operator.kernel_seconds is None else operator.kernel_seconds
            made_bytes = sum(map(lineage.sizes.__getitem__, made))
            seconds[index] = own + _CALL_SECONDS + seconds_per_byte * made_bytes
            if operator.result_layouts:
                key = operator.name, operator.operand_layouts, operator.result_layouts
                alike[key].append(index)
    for indexes in alike.values():
        median = statistics.median_low(seconds[index] for index in indexes)
        for index in indexes:
            seconds[index] = median
    return seconds
