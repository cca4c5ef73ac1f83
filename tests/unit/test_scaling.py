"""A step is scaled to the top of its bucket, each result by its own rate of growth."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from snugfit.trace.recording import BlockRecord, Event, Guard, Recording
from snugfit.trace.records import Layout, Phase
from snugfit.trace.scaling import BUCKET_GROWTH, scaled


def step(length):
    """Its results are linear in the length, then quadratic, then constant, then linear again."""
    sizes = [*[64 * length] * 3, 8 * length**2, 4096, 64 * length]
    events = [
        Event(Guard("op", True, False), Phase.FORWARD, (block,), (), 0, 1, 1)._replace(
            elements=size, result_layouts=(Layout((size,), (1,), "float32"),)
        )
        for block, size in enumerate(sizes, start=1)
    ]
    blocks = {e.blocks[0]: BlockRecord(4 * e.elements, len(sizes), 0, 0, 1) for e in events}
    return Recording(events, blocks, {})


@given(st.integers(100, 400), st.integers(100, 400))
def test_a_scaled_step_is_the_step_of_a_greater_length(length, other_length):
    assume(length != other_length)
    known = [event.elements for event in step(other_length).events[:-1]]
    larger, expected = scaled(step(length), known, 0), step(length * BUCKET_GROWTH)
    for block, record in expected.blocks.items():
        assert larger.blocks[block].size_bytes == pytest.approx(record.size_bytes, rel=1e-3)


def test_a_step_of_the_same_size_is_left_as_it_is():
    recording = step(100)
    assert scaled(recording, [event.elements for event in recording.events], 10**9) is recording
