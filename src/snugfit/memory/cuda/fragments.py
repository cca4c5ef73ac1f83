"""Finds the cheapest way to a gap of a given size, when the free memory lies in pieces."""

from collections.abc import Container, Iterator, Sequence

from snugfit.memory.cuda.device import Segment, Span


def cheapest_to_clear(
    segments: Sequence[Segment], movable: Container[int], size_bytes: int, unreserved_bytes: int
) -> list[int]:
    """The addresses of the fewest bytes to move out. None of them, if no choice would do.

    The gap is either inside a segment, or a new segment for which others are given back. If there
    is one already, the failed operator had taken it itself, and needs a second.
    """
    for wanted_bytes in (size_bytes, 2 * size_bytes, 3 * size_bytes):
        ways = [way for segment in segments for way in _windows(segment, movable, wanted_bytes)]
        if (way := _whole_segments(segments, movable, wanted_bytes - unreserved_bytes)) is not None:
            ways.append(way)
        if addresses := [s.address for s in min(ways, key=_used_bytes, default=()) if s.is_used]:
            return addresses
    return []


def _windows(segment: Segment, movable: Container[int], size_bytes: int) -> Iterator[Segment]:
    first = total_bytes = 0
    for last, span in enumerate(segment):
        total_bytes += span.size_bytes
        if span.is_used and span.address not in movable:
            first, total_bytes = last + 1, 0
        while first <= last and total_bytes >= size_bytes:
            yield segment[first : last + 1]
            total_bytes -= segment[first].size_bytes
            first += 1


def _whole_segments(
    segments: Sequence[Segment], movable: Container[int], size_bytes: int
) -> Segment | None:
    def share_used(segment: Segment) -> float:
        return _used_bytes(segment) / sum(span.size_bytes for span in segment)

    chosen: list[Span] = []
    for segment in sorted(segments, key=share_used):
        if size_bytes > 0 and all(span.address in movable for span in segment if span.is_used):
            chosen += segment
            size_bytes -= sum(span.size_bytes for span in segment)
    return chosen if size_bytes <= 0 else None


def _used_bytes(spans: Segment) -> int:
    return sum(span.size_bytes for span in spans if span.is_used)
