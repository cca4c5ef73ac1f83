"""A simulated flash drive: page-mapped, with greedy garbage collection."""

import itertools
from collections import deque

from snugfit.units import GIB, KIB

PAGE_BYTES, BLOCK_PAGES = 16 * KIB, 256

_SPARE_SHARE = 0.07
_STATIC_SHARE = 0.3  # a system that is never rewritten, but for its log
_LOG_PAGES = 2048
_PAGES_PER_LOG_WRITE = 200  # small writes in between leave live pages in every block


class Flash:
    def __init__(self, logical_pages: int) -> None:
        blocks = int(logical_pages * (1 + _SPARE_SHARE)) // BLOCK_PAGES + 3
        self.erases = 0
        self._live: list[set[int]] = [set() for _ in range(blocks)]  # logical pages, by block
        self._block_of: dict[int, int] = {}
        self._erased, self._full = deque(range(1, blocks)), set()
        self._open, self._used = 0, 0

    def write(self, page: int) -> None:
        self._program(page)
        while len(self._erased) < 2:
            victim = min(self._full, key=lambda block: len(self._live[block]))
            self._full.remove(victim)
            for survivor in list(self._live[victim]):
                self._program(survivor)
            self._erased.append(victim)
            self.erases += 1

    def trim(self, page: int) -> None:
        if (block := self._block_of.pop(page, None)) is not None:
            self._live[block].remove(page)

    def _program(self, page: int) -> None:
        self.trim(page)
        if self._used == BLOCK_PAGES:
            self._full.add(self._open)
            self._open, self._used = self._erased.popleft(), 0
        self._block_of[page] = self._open
        self._live[self._open].add(page)
        self._used += 1


def erases_per_run(log: list[tuple[str, int | None]], drive_bytes: int = 4 * GIB) -> float:
    """Replays a run's files again and again, and counts once the drive has been through them."""
    pages = drive_bytes // PAGE_BYTES
    flash, static_pages = Flash(pages), int(pages * _STATIC_SHARE)
    for page in range(pages):
        flash.write(page)
    free = deque(range(static_pages, pages))
    for page in free:
        flash.trim(page)

    system_log, written = itertools.cycle(range(_LOG_PAGES)), itertools.count(1)
    warm_up, runs, before = 1, 3, 0
    for run in range(warm_up + runs):
        before = flash.erases if run == warm_up else before
        files: dict[str, list[int]] = {}
        for name, size_bytes in (*log, *((name, None) for name, _ in log)):
            if size_bytes is None:
                for page in files.pop(name, ()):
                    flash.trim(page)
                    free.append(page)
                continue
            files[name] = [free.popleft() for _ in range(-(-size_bytes // PAGE_BYTES))]
            for page in files[name]:
                flash.write(page)
                if next(written) % _PAGES_PER_LOG_WRITE == 0:
                    flash.write(next(system_log))
    return (flash.erases - before) / runs
