"""Scales a recorded step: up to the top of its size bucket, or to another speed.

Two steps with the same operators show how each result grows with the batch: not at all, as a
weight's gradient does, in proportion, or up to its square, as attention's scores do.
"""

import dataclasses
import math
from collections.abc import Sequence

from snugfit.trace.recording import BlockRecord, Event, Recording
from snugfit.trace.records import Phase

BUCKET_GROWTH = 1.125

# Steps that differ by less than this in all say nothing of the powers.
_MIN_LOG_RATIO = 0.002


def scaled(recording: Recording, other_elements: Sequence[int], min_base_bytes: int) -> Recording:
    """`other_elements` has `Event.elements` of another step, as far as their sequences agree."""
    events, blocks = list(recording.events), dict(recording.blocks)
    if not (growths := _growths(events, other_elements)):
        return recording

    def grow(block: int, growth: float) -> None:
        if record := blocks.get(block):
            blocks[block] = record._replace(size_bytes=int(record.size_bytes * growth))

    for index, growth in growths.items():
        event = events[index]
        cut = event.cut
        if cut and cut.product and not event.tiled:  # a trial holds for one shape
            cut = None
        events[index] = event._replace(
            cut=cut,
            elements=int(event.elements * growth),
            workspace_bytes=int(event.workspace_bytes * growth),
        )
        for block in event.created:
            grow(block, growth)
    for block, record in recording.blocks.items():
        if record.older and record.ended >= 0:  # the batch, or what the last step made of its own
            grow(block, BUCKET_GROWTH)
    larger = dataclasses.replace(recording, events=events, blocks=blocks)
    if (missing_bytes := min_base_bytes - larger.base_bytes) > 0:
        blocks[-1] = BlockRecord(missing_bytes, ended=-1, older=True, in_file=False, changing=True)
    return larger


def _growths(events: Sequence[Event], other_elements: Sequence[int]) -> dict[int, float]:
    """By event. One that the other step lacks grows as a result of the same size does."""
    required = [index for index, event in enumerate(events) if not event.guard.is_optional]
    others = dict(zip(required, other_elements, strict=False))
    ratios = {
        index: abs(math.log(events[index].elements / other))
        for index, other in others.items()
        if other and events[index].elements not in (0, other)
    }
    if not ratios:
        return {}
    linear = max(sorted(ratios.values())[len(ratios) // 4], _MIN_LOG_RATIO)
    growths = {at: BUCKET_GROWTH ** min(max(ratio / linear, 1), 2) for at, ratio in ratios.items()}
    by_size = {size: growths[at] for at in growths for size in _sizes(events[at])[:1]}
    for index, event in enumerate(events):
        is_unknown = index not in others and event.elements and event.phase is not Phase.UPDATE
        if is_unknown and (found := [by_size[size] for size in _sizes(event) if size in by_size]):
            growths[index] = found[0]
    return growths


def _sizes(event: Event) -> list[int]:
    return [math.prod(layout.shape) for layout in event.result_layouts]


def retimed(recording: Recording, factor: float) -> Recording:
    events = [
        event._replace(seconds=factor * event.seconds, kernel_seconds=factor * event.kernel_seconds)
        for event in recording.events
    ]
    return dataclasses.replace(recording, events=events)
