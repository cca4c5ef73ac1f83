"""The covering problem at the heart of a plan: free enough bytes in every layer."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.graph import Window
from snugfit.units import round_up


class Offer(NamedTuple):
    """Each byte taken from an offer is freed in all of its windows."""

    windows: Sequence[Window]
    max_bytes: int
    unit_bytes: int  # amounts are multiples of this, or else `max_bytes`


def freed_bytes(offers: Sequence[Offer], amounts: Sequence[int], layers: int) -> NDArray[np.int64]:
    """What these amounts free in each layer."""
    change = [0] * (layers + 1)
    for offer, amount in zip(offers, amounts, strict=True):
        for start, stop in offer.windows if amount else ():
            change[start] += amount
            change[stop] -= amount
    return np.cumsum(change[:layers], dtype=np.int64)


def cover(
    deficit_bytes: NDArray[np.int64], offers: Sequence[Offer], reservation_bytes: int
) -> list[int]:
    """How much to take of each offer so that no layer has a deficit left.

    It sweeps the layers, and meets each deficit from the offer whose window lasts longest. For
    single windows that takes the fewest bytes possible (it is Belady's rule). A layer that is short
    frees the reservation too, so the small deficits that follow need no moves of their own. Where
    the offers run out, the deficit stays.
    """
    layers = len(deficit_bytes)
    amounts = [0] * len(offers)
    opening: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    for index, offer in enumerate(offers):
        for start, stop in offer.windows if offer.max_bytes else ():
            reach = stop
            if stop == layers:  # it may go on in the next step
                reach += next((last for first, last in offer.windows if first == 0), 0)
            opening[start].append((-reach, -offer.max_bytes, index, stop))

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
            offer = offers[index]
            if closes <= layer or amounts[index] == offer.max_bytes:
                heapq.heappop(open_now)
                continue
            amount = min(offer.max_bytes, round_up(amounts[index] + short, offer.unit_bytes))
            added, amounts[index] = amount - amounts[index], amount
            freed += added
            for start, stop in offer.windows:
                change[stop] -= added
                change[start] += added  # no effect on layers that are already behind
    return amounts


def trim(
    deficit_bytes: NDArray[np.int64], offers: Sequence[Offer], amounts: Sequence[int]
) -> list[int]:
    """Gives back what later choices have made unnecessary, shortest windows first."""
    surplus = freed_bytes(offers, amounts, len(deficit_bytes)) - deficit_bytes
    trimmed = list(amounts)
    chosen = [index for index, amount in enumerate(amounts) if amount]
    chosen.sort(key=lambda index: sum(stop - start for start, stop in offers[index].windows))
    tightest = 0  # a layer that had nothing to spare; most windows hold it, which saves a search
    for index in chosen:
        offer = offers[index]
        least = (trimmed[index] - 1) % offer.unit_bytes + 1
        if surplus[tightest] < least and any(a <= tightest < b for a, b in offer.windows):
            continue
        spare = trimmed[index]
        for start, stop in offer.windows:
            layer = start + int(surplus[start:stop].argmin())
            if surplus[layer] < spare:
                spare, tightest = int(surplus[layer]), layer
        returned = trimmed[index] - round_up(trimmed[index] - spare, offer.unit_bytes)
        if returned > 0:
            trimmed[index] -= returned
            for start, stop in offer.windows:
                surplus[start:stop] -= returned
    return trimmed
