"""Which stretches of host memory become buffers.

OpenCL leaves overlapping buffers undefined, so operands that overlap share one. A buffer that the
device writes covers nothing else, since the CPU is at work beside it.
"""

import mmap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snugfit.compute.products import Step


class Region(NamedTuple):
    memory: range
    is_written: bool

    def covers(self, memory: range) -> bool:
        return self.memory.start <= memory.start and memory.stop <= self.memory.stop


def regions_of(steps: Sequence[Step], *, whole_pages: bool) -> list[Region]:
    """Drivers share whole pages most readily, so those that are only read may be widened."""
    results = {matrix.memory for step in steps for matrix in step.written}
    written, read = _merged(results), [*{m.memory for s in steps for m in s.matrices} - results]
    if whole_pages:
        read = [_widened(memory, written) for memory in read]
    return [Region(m, False) for m in _merged(read)] + [Region(m, True) for m in written]


def has_pages_to_itself(region: Region, regions: Sequence[Region]) -> bool:
    pages = _pages(region.memory)
    return not any(other is not region and _overlap(pages, other.memory) for other in regions)


def _pages(memory: range) -> range:
    page_bytes = mmap.PAGESIZE
    return range(memory.start - memory.start % page_bytes, memory.stop + -memory.stop % page_bytes)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _widened(memory: range, written: Sequence[range]) -> range:
    pages = _pages(memory)
    return memory if any(_overlap(pages, other) for other in written) else pages


def _merged(memories: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for memory in sorted(memories, key=lambda memory: memory.start):
        if merged and _overlap(merged[-1], memory):
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, memory.stop))
        else:
            merged.append(memory)
    return merged
