"""The parts of the GPU's backend that need no device."""

from hypothesis import given
from hypothesis import strategies as st

from snugfit.memory.cuda.device import Span, requested_bytes
from snugfit.memory.cuda.extents import Extents
from snugfit.memory.cuda.fragments import cheapest_to_clear
from snugfit.units import MIB


@given(st.lists(st.integers(1, 40), max_size=30), st.randoms())
def test_extents_never_overlap_and_join_again(sizes, random):
    extents, taken = Extents(), []
    extents.give(range(200))
    for size in sizes:
        taken += filter(None, [extents.take(size)])
        assert sum(map(len, taken)) == len(set().union(*taken))
        if taken and random.random() < 0.4:
            extents.give(taken.pop(random.randrange(len(taken))))
    for extent in taken:
        extents.give(extent)
    assert extents.take(999) == range(200)


def segments(*layouts):
    """A negative size is free. Each span's address is its place, counted from 0."""
    places = iter(range(99))
    return [[Span(next(places), abs(size), size > 0) for size in layout] for layout in layouts]


def test_the_cheapest_gap():
    memory = segments([8, -4, 2, -4, 9], [-10, 1], [3, -9])
    assert cheapest_to_clear(memory, range(9), 11, 0) == [6]
    assert cheapest_to_clear(memory, {0, 2, 4, 7}, 11, 0) == [7]
    assert cheapest_to_clear(memory, range(9), 30, 7) == [6, 7]
    assert cheapest_to_clear(memory, {2}, 30, 0) == []
    assert cheapest_to_clear(segments([-5, 1, -4]), {1}, 5, 0) == [1]  # the gap was not enough


def test_what_an_error_says_was_asked_for():
    error = RuntimeError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has 20.00 MiB")
    assert requested_bytes(error) == 1536 * MIB
    assert requested_bytes(RuntimeError("CUDA error: out of memory")) == 0
