"""Cuts a kernel's work into launches that end long before a driver's watchdog does it for them.

Mali's open driver ends a job after 500 ms, and may report success. No cut changes a bit.
"""

from collections.abc import Iterator
from typing import NamedTuple

SUM_BLOCK = 256  # as in `product.cl`

# A shape may be several times as slow as the last, and a hot GPU slower again.
_LAUNCH_SECONDS = 0.04
_FIRST_FLOPS_PER_SECOND = 1e9
_MAX_GROWTH = 4

_MAX_GROUPS = 2**16 - 1  # in the third dimension, on NVIDIA's


class Work(NamedTuple):
    groups: int
    terms: int  # that each group sums. They can be cut at multiples of `SUM_BLOCK`
    term_flops: int  # of one term in one group
    setup_terms: int = 0  # as many would take as long as a group's start and end

    @property
    def costed_terms(self) -> int:
        return max(self.terms + self.setup_terms, 1)


class Span(NamedTuple):
    """One launch's part of the work."""

    first_group: int
    groups: int
    first_term: int
    stop_term: int


class Pace:
    """How much a launch may do. It starts low, and follows what the device has shown."""

    def __init__(self, busy_groups: int) -> None:
        """Fewer than `busy_groups` leave parts of the device idle, and so take as long."""
        self.max_flops = _FIRST_FLOPS_PER_SECOND * _LAUNCH_SECONDS
        self._busy_groups = busy_groups

    def flops_of(self, work: Work) -> int:
        return max(work.groups, self._busy_groups) * work.costed_terms * work.term_flops

    def cut(self, work: Work) -> Iterator[Span]:
        group_terms = int(self.max_flops / work.term_flops)  # the product of a launch's two counts
        groups = min(max(group_terms // work.costed_terms, self._busy_groups), _MAX_GROUPS)
        terms = max(group_terms // groups // SUM_BLOCK, 1) * SUM_BLOCK
        terms = max(work.terms, 1) if groups * work.terms <= group_terms else terms
        for first in range(0, work.groups, groups):
            for term in range(0, max(work.terms, 1), terms):
                count = min(groups, work.groups - first)
                yield Span(first, count, term, min(term + terms, work.terms))

    def learn(self, flops: int, seconds: float) -> None:
        if flops and seconds > 0:
            self.max_flops = min(_MAX_GROWTH * self.max_flops, flops / seconds * _LAUNCH_SECONDS)


def whole(work: Work) -> Iterator[Span]:
    """For a device with no watchdog."""
    yield Span(0, work.groups, 0, work.terms)
