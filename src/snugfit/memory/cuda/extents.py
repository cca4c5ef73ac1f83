"""The free ranges of a pool or a file."""

import bisect


class Extents:
    def __init__(self) -> None:
        self._free: list[range] = []  # in order, and never adjacent

    def take(self, max_bytes: int) -> range:
        """The lowest that is free. It may be shorter than was asked, or empty."""
        if not self._free:
            return range(0)
        first = self._free[0]
        self._free[:1] = filter(None, [first[max_bytes:]])
        return first[:max_bytes]

    def give(self, extent: range) -> None:
        start, stop = extent.start, extent.stop
        first = last = bisect.bisect_left(self._free, start, key=lambda other: other.start)
        if first and self._free[first - 1].stop == start:
            first -= 1
            start = self._free[first].start
        if last < len(self._free) and self._free[last].start == stop:
            stop = self._free[last].stop
            last += 1
        self._free[first:last] = [range(start, stop)]

    def remove(self, extent: range) -> None:
        self._free.remove(extent)
