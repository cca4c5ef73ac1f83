"""The covering problem at the heart of a plan: free enough bytes in every layer."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.graph import Window
from snugfit.units import round_up


class EvictionCandidate(NamedTuple):
    """Each byte taken from a candidate is freed in all of its windows."""

    windows: Sequence[Window]
    max_bytes: int
    unit_bytes: int  # amounts are multiples of this, or else `max_bytes`


def freed_bytes(
    candidates: Sequence[EvictionCandidate], amounts: Sequence[int], layers: int
) -> NDArray[np.int64]:
    """What these amounts free in each layer."""
    change = [0] * (layers + 1)
    for candidate, amount in zip(candidates, amounts, strict=True):
        for start, stop in candidate.windows if amount else ():
            change[start] += amount
            change[stop] -= amount
    return np.cumsum(change[:layers], dtype=np.int64)


def cover(
    deficit_bytes: NDArray[np.int64],
    candidates: Sequence[EvictionCandidate],
    reservation_bytes: int,
) -> list[int]:
    """How much to take of each candidate so that no layer has a deficit left.

    It sweeps the layers, and meets each deficit from the candidate whose window lasts longest.
    For single windows that takes the fewest bytes possible (it is Belady's rule). A layer that is
    short frees the reservation too, so the small deficits that follow need no moves of their own.
    Where the candidates run out, the deficit stays.
    """
    layers = len(deficit_bytes)
    amounts = [0] * len(candidates)
    opening: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    for index, candidate in enumerate(candidates):
        for start, stop in candidate.windows if candidate.max_bytes else ():
            reach = stop
            if stop == layers:  # it may go on in the next step
                reach += next((last for first, last in candidate.windows if first == 0), 0)
            opening[start].append((-reach, -candidate.max_bytes, index, stop))

    open_now: list[tuple[int, int, int, int]] = []
    change = [0] * (layers + 1)
    freed = 0
    for layer, deficit in enumerate(deficit_bytes.tolist()):
        freed += change[layer]
        for entry in opening.get(layer, ()):
            heapq.heappush(open_now, entry)
        if freed >= deficit:
            continue
        while open_now and (short := deficit + reservation_bytes - freed) > 0:
            _, _, index, closes = open_now[0]
            candidate = candidates[index]
            if closes <= layer or amounts[index] == candidate.max_bytes:
                heapq.heappop(open_now)
                continue
            amount = min(
                candidate.max_bytes, round_up(amounts[index] + short, candidate.unit_bytes)
            )
            added, amounts[index] = amount - amounts[index], amount
            freed += added
            for start, stop in candidate.windows:
                change[stop] -= added
                change[start] += added  # no effect on layers that are already behind
    return amounts


def trim(
    deficit_bytes: NDArray[np.int64],
    candidates: Sequence[EvictionCandidate],
    amounts: Sequence[int],
) -> list[int]:
    """Gives back what later choices have made unnecessary, shortest windows first."""
    surplus = freed_bytes(candidates, amounts, len(deficit_bytes)) - deficit_bytes
    trimmed = list(amounts)
    chosen = [index for index, amount in enumerate(amounts) if amount]
    chosen.sort(key=lambda index: sum(stop - start for start, stop in candidates[index].windows))
    tightest = 0  # a layer that had nothing to spare; most windows hold it, which saves a search
    for index in chosen:
        candidate = candidates[index]
        min_bytes = (trimmed[index] - 1) % candidate.unit_bytes + 1
        if surplus[tightest] < min_bytes and any(a <= tightest < b for a, b in candidate.windows):
            continue
        spare = trimmed[index]
        for start, stop in candidate.windows:
            layer = start + int(surplus[start:stop].argmin())
            if surplus[layer] < spare:
                spare, tightest = int(surplus[layer]), layer
        returned = trimmed[index] - round_up(trimmed[index] - spare, candidate.unit_bytes)
        if returned > 0:
            trimmed[index] -= returned
            for start, stop in candidate.windows:
                surplus[start:stop] -= returned
    return trimmed
