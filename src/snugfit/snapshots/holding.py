"""Keeps arrays as they are now, while training goes on, until a background save has read them."""

import contextlib
import itertools

import numpy as np

from snugfit.errors import SnapshotError
from snugfit.snapshots.access import Access
from snugfit.snapshots.arrays import View
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.records import Array
from snugfit.units import KIB, MIB

# What cannot be guarded is copied: small tensors, and the ragged ends of others.
_MAX_COPY_BYTES, _MAX_COPIED_BYTES = 256 * KIB, 8 * MIB

_tickets = itertools.count(1)


class Held:
    """Copies of an array's two ends, and between them memory whose writers wait."""

    def __init__(self, view: View, size_bytes: int, access: Access, ticket: int, held: range):
        self._view, self._access, self._ticket = view, access, ticket
        self._first = held.start - view.address if held and view.address else 0
        self._held = held
        self._head = np.empty(self._first, np.uint8)
        self._tail = np.empty(size_bytes - self._first - len(held), np.uint8)
        for start, end in ((0, self._head), (self._first + len(held), self._tail)):
            if len(end):
                view.read(start, end)

    def read(self, start: int, into: Buffer) -> None:
        head = self._head[start : start + len(into)]
        start, into[: len(head)], into = start + len(head) - self._first, head, into[len(head) :]
        if not len(into):
            return
        middle = self._held[start : start + len(into)]
        if middle and not self._access.copy(into.ctypes.data, middle[0], len(middle), self._ticket):
            raise SnapshotError(
                "The background save stalled for so long that a tensor could no longer be kept as "
                "it was. This snapshot was not saved."
            )
        start, into = max(start - len(self._held), 0), into[len(middle) :]
        into[:] = self._tail[start : start + len(into)]

    def release(self) -> None:
        self._access.release(self._ticket)


def hold(
    arrays: tuple[Array, ...], views: list[View], access: Access, cleanup: contextlib.ExitStack
) -> dict[int, Held]:
    """Those arrays that can wait, by number. The others must be saved before training goes on."""
    guarded: dict[int, tuple[int, range]] = {}
    for number, (array, view) in enumerate(zip(arrays, views, strict=True)):
        ticket = next(_tickets)
        cleanup.callback(access.release, ticket)
        held = access.hold(ticket, view.address, array.size_bytes) if view.address else range(0)
        guarded[number] = ticket, held

    waiting, left_bytes = {}, _MAX_COPIED_BYTES
    access.make_room(left_bytes)
    for number, (ticket, held) in guarded.items():
        copy_bytes = arrays[number].size_bytes - len(held)
        if copy_bytes <= min(_MAX_COPY_BYTES, left_bytes):
            left_bytes -= copy_bytes
            waiting[number] = Held(views[number], arrays[number].size_bytes, access, ticket, held)
        else:
            access.release(ticket)
    return waiting
