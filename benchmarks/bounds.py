"""A limit to judge a plan by."""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from snugfit.plan.graph import UNCHANGING, build_graph
from snugfit.trace.records import Trace
from snugfit.units import MIB


def min_written_bytes(trace: Trace, room_bytes: int) -> float:
    """The fewest bytes that any swapping plan writes in a steady step, by linear programming.

    Moves are instant and any byte can move alone. The variables are the bytes absent in each layer,
    those that leave in each interval, and those written of each version.
    """
    graph = build_graph(trace)
    layers, intervals = graph.layers, graph.intervals.rows()
    versions = sorted({interval.version for interval in intervals} - {UNCHANGING})
    column = {version: layers + len(intervals) + index for index, version in enumerate(versions)}
    columns = layers + len(intervals) + len(versions)

    # What is absent changes from layer to layer by what leaves and what returns.
    flow = [(layer, layer, 1) for layer in range(layers)]
    flow += [(layer, layer - 1, -1) for layer in range(1, layers)]
    # No more leaves than has been written. The first row is empty, in case no other exists.
    written = [(0, 0, 0)]
    for index, interval in enumerate(intervals):
        for start, stop in graph.windows(interval.start, interval.stop):
            flow.append((start, layers + index, -1))
            if stop < layers:
                flow.append((stop, layers + index, 1))
        if interval.version != UNCHANGING:
            written += [(index + 1, layers + index, 1), (index + 1, column[interval.version], -1)]

    def matrix(entries: list[tuple[int, int, int]], rows: int) -> coo_array:
        row, col, value = zip(*entries, strict=True)
        return coo_array((value, (row, col)), shape=(rows, columns))

    solution = linprog(
        np.arange(columns) >= columns - len(versions),
        A_ub=matrix(written, len(intervals) + 1),
        b_ub=np.zeros(len(intervals) + 1),
        A_eq=matrix(flow, layers),
        b_eq=np.zeros(layers),
        bounds=[(max(load - room_bytes, 0) / MIB, None) for load in graph.load_bytes]
        + [(0, interval.size_bytes / MIB) for interval in intervals]
        + [(0, None)] * len(versions),
    )
    return solution.fun * MIB if solution.success else float("inf")
