"""What a step takes with nothing dropped, and what recomputing each of its operators would take."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.passes.lineage import Lineage
from snugfit.trace.records import Operator, Trace
from snugfit.units import MIB

# Besides its kernel, a recomputation rebuilds its arguments, and protects and moves frames.
_CALL_SECONDS = 100e-6
_SECONDS_PER_BYTE = 30e-6 / MIB


@dataclass(frozen=True)
class Loads:
    """The bytes that must be resident at each operator if nothing is written.

    An unchanging storage can be evicted with no write, so it counts only while it is in use.
    """

    before: NDArray[np.int64]
    during: NDArray[np.int64]
    unchanging: frozenset[int]
    full_peak_bytes: int  # with nothing evicted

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
    sizes = np.fromiter((s.size_bytes for s in storages), np.int64)
    firsts = np.fromiter((-1 if s.first_index is None else s.first_index for s in storages), int)
    lasts = np.fromiter((count if s.last_index is None else s.last_index for s in storages), int)
    if kept_until:
        lasts[list(kept_until)] = list(kept_until.values())
    born, freed = np.zeros((2, count + 2), np.int64)
    np.add.at(born, firsts + 1, sizes)
    np.add.at(freed, lasts + 1, sizes)
    before = np.cumsum(born - freed)[:count]
    during = before + born[1:-1] + np.fromiter((op.workspace_bytes for op in operators), np.int64)
    full_peak_bytes = int(during.max(initial=0))

    idle_bytes = int(sizes[list(unchanging)].sum())
    for index, operator in enumerate(operators) if unchanging else ():
        if not operator.tiled and (used := unchanging.intersection(operator.reads)):
            during[index] += sum(storages[storage].size_bytes for storage in used)
    return Loads(before - idle_bytes, during - idle_bytes, unchanging, full_peak_bytes)


def recompute_seconds(trace: Trace, lineage: Lineage) -> list[float]:
    """By operator. One timing is noisy, so those with the same name and layouts share a median."""
    seconds = [0.0] * len(trace.operators)
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for index, made in enumerate(lineage.outputs):
        if made:
            operator = trace.operators[index]
            own = operator.seconds if operator.kernel_seconds is None else operator.kernel_seconds
            made_bytes = sum(map(lineage.sizes.__getitem__, made))
            seconds[index] = own + _CALL_SECONDS + _SECONDS_PER_BYTE * made_bytes
            if operator.result_layouts:
                key = operator.name, operator.operand_layouts, operator.result_layouts
                alike[key].append(index)
    for indexes in alike.values():
        median = statistics.median_low(seconds[index] for index in indexes)
        for index in indexes:
            seconds[index] = median
    return seconds
