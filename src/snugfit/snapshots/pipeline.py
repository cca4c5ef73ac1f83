"""Works on a few chunks at a time, on threads, in memory that does not grow with the state."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from snugfit.snapshots import access
from snugfit.snapshots.codec import SPARE_BYTES, Buffer, new_buffer, scratch_bytes
from snugfit.snapshots.records import Array
from snugfit.units import round_up

_Result = TypeVar("_Result")

# Each takes about 6 MiB. More would outrun any drive of a small machine.
_MAX_THREADS = 4


class Slot(NamedTuple):
    """The buffers of one job, from before it is submitted until its result has been handled."""

    chunk: Buffer
    stored: Buffer


class Workspace(NamedTuple):
    """The buffers of one thread."""

    reference: Buffer
    scratch: Buffer


class Pipeline:
    """One thread at a time drives it, and gets the results in the order of the jobs.

    The threads are its own. An executor's refuse work once the main thread has ended, and a
    background save may outlive that.
    """

    def __init__(self, arrays: Iterable[Array], threads: int | None = None) -> None:
        threads = threads or min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        size = round_up(max((array.span_bytes(0) for array in arrays), default=0) + 1, SPARE_BYTES)
        slots = threads + 2
        access.current().make_room((2 * slots + 4 * threads) * (size + SPARE_BYTES))
        self._free = [Slot(new_buffer(size), new_buffer(size + SPARE_BYTES)) for _ in range(slots)]
        self._pending: deque[tuple[Slot, Future[Any], Callable[[Any], None]]] = deque()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = []
        for _ in range(threads):
            workspace = Workspace(new_buffer(size), new_buffer(scratch_bytes(size)))
            thread = threading.Thread(target=_serve, args=(self._jobs, workspace), daemon=True)
            thread.start()
            self._threads.append(thread)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._free.clear()
        self._pending.clear()

    def next_slot(self) -> Slot:
        """The slot that the next job will get."""
        if not self._free:
            self._finish_oldest()
        return self._free[-1]

    def submit(
        self, work: Callable[[Slot, Workspace], _Result], then: Callable[[_Result], None]
    ) -> None:
        slot = self.next_slot()
        future: Future[_Result] = Future()
        self._pending.append((self._free.pop(), future, then))
        self._jobs.put((work, slot, future))

    def drain(self) -> None:
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        slot, future, then = self._pending.popleft()
        then(future.result())
        self._free.append(slot)


def _serve(jobs: "queue.SimpleQueue[Any]", workspace: Workspace) -> None:
    for work, slot, future in iter(jobs.get, None):
        try:
            future.set_result(work(slot, workspace))
        except Exception as error:
            future.set_exception(error)
