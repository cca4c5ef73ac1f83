"""The covering problem of the swap pass: free enough bytes in every layer."""

import heapq
from typing import NamedTuple

import numpy as np

from snugfit.plan.graph import Column, Windows
from snugfit.units import round_up


class EvictionCandidates(NamedTuple):
    """Each byte taken from a candidate is freed in all the windows that it owns."""

    windows: Windows
    max_bytes: Column
    unit_bytes: Column  # amounts are multiples of this, or else `max_bytes`


def cover(deficit_bytes: Column, candidates: EvictionCandidates, reservation_bytes: int) -> Column:
    """How much to take of each candidate so that no layer has a deficit left.

    A layer that is short frees the reservation too, so the small deficits that follow need no moves
    of their own. Where the candidates run out, the deficit stays.
    """
    # Only layers near the room matter, and the windows over them. Those are numbered anew.
    is_tight = deficit_bytes + reservation_bytes > 0
    numbers = np.concatenate([[0], np.cumsum(is_tight)])
    owner, start, stop = candidates.windows
    reach = _reaches(candidates, len(deficit_bytes))
    useful = np.flatnonzero((numbers[start] < numbers[stop]) & (candidates.max_bytes[owner] > 0))
    useful = useful[np.argsort(owner[useful], kind="stable")]
    lengths = np.bincount(owner, stop - start, len(candidates.max_bytes))
    tight = candidates._replace(
        windows=Windows(owner[useful], numbers[start[useful]], numbers[stop[useful]])
    )

    deficit_bytes = deficit_bytes[is_tight]
    amounts = _sweep(deficit_bytes, tight, reach[useful], reservation_bytes)
    chosen = np.flatnonzero(amounts)
    shortest_first = chosen[np.argsort(lengths[chosen], kind="stable")]
    return _trim(deficit_bytes + reservation_bytes, tight, amounts, shortest_first)


def _reaches(candidates: EvictionCandidates, layers: int) -> Column:
    """Where each window ends, counting on into the next step if its owner stays idle there."""
    owner, start, stop = candidates.windows
    in_next_step = np.zeros_like(candidates.max_bytes)
    in_next_step[owner[start == 0]] = stop[start == 0]
    reach: Column = stop + (stop == layers) * in_next_step[owner]
    return reach


def _bounds(candidates: EvictionCandidates) -> memoryview:
    """Where each candidate's windows begin, and then their end. They must be sorted by owner."""
    return candidates.windows.owner.searchsorted(np.arange(len(candidates.max_bytes) + 1)).data


def _sweep(
    deficit_bytes: Column, candidates: EvictionCandidates, reach: Column, reservation_bytes: int
) -> Column:
    """Meets each layer's deficit from the window that reaches furthest.

    For single windows that takes the fewest bytes possible (it is Belady's rule).
    """
    windows, amounts = candidates.windows, np.zeros_like(candidates.max_bytes)
    order = np.lexsort((-candidates.max_bytes[windows.owner], -reach))  # a place in it is a rank
    opening = np.argsort(windows.start[order], kind="stable")  # ranks
    opened_by = windows.start[order][opening].searchsorted(np.arange(len(deficit_bytes)), "right")

    # Memory views give Python's integers quickly, without a list of them all.
    owners, closes, ranks = windows.owner[order].data, windows.stop[order].data, opening.data
    starts, stops, bounds = windows.start.data, windows.stop.data, _bounds(candidates)
    max_bytes, unit_bytes = candidates.max_bytes.data, candidates.unit_bytes.data
    taken = amounts.data
    heap: list[int] = []
    change = [0] * (len(deficit_bytes) + 1)
    freed = opened = 0
    for layer, deficit in enumerate(deficit_bytes.data):
        freed += change[layer]
        if freed >= deficit:
            continue
        for rank in ranks[opened : (opened := opened_by.item(layer))]:
            if closes[rank] > layer:
                heapq.heappush(heap, rank)
        while heap and (short := deficit + reservation_bytes - freed) > 0:
            index = owners[heap[0]]
            if closes[heap[0]] <= layer or taken[index] == max_bytes[index]:
                heapq.heappop(heap)
                continue
            amount = min(max_bytes[index], round_up(taken[index] + short, unit_bytes[index]))
            added, taken[index] = amount - taken[index], amount
            freed += added
            for window in range(bounds[index], bounds[index + 1]):
                change[stops[window]] -= added
                change[starts[window]] += added  # no effect on layers that are already behind
    return amounts


def _trim(
    deficit_bytes: Column, candidates: EvictionCandidates, amounts: Column, order: Column
) -> Column:
    """Gives back, in this order, what later choices have made unnecessary."""
    surplus = candidates.windows.total(amounts, len(deficit_bytes)) - deficit_bytes
    starts, stops = candidates.windows.start.data, candidates.windows.stop.data
    bounds, taken, unit_bytes = _bounds(candidates), amounts.data, candidates.unit_bytes.data
    left = surplus.data
    tightest = 0  # a layer that had nothing to spare. Most windows hold it, which saves a search
    for index in order.data:
        own = range(bounds[index], bounds[index + 1])
        spare = amount = taken[index]
        min_bytes = (amount - 1) % unit_bytes[index] + 1
        for window in own:
            if not (starts[window] <= tightest < stops[window] and left[tightest] < min_bytes):
                layer = starts[window] + int(surplus[starts[window] : stops[window]].argmin())
                tightest = layer if left[layer] < spare else tightest
                spare = min(spare, left[layer])
                if spare >= min_bytes:
                    continue
            break
        else:
            returned = amount - round_up(amount - spare, unit_bytes[index])
            taken[index] -= returned
            for window in own:
                surplus[starts[window] : stops[window]] -= returned
    return amounts
