"""Copies between the GPU and the tiers below it: the pinned pool, and then the drive.

The order of all copies follows from two rules. A copy starts after all that the compute stream has
queued, and the compute stream waits for it (`Tiers.finish`) before either end is used or freed.
"""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from snugfit.memory.cuda.device import Event, Gpu, Stream
from snugfit.memory.cuda.pool import PinnedPool
from snugfit.memory.cuda.spill import ALIGNMENT_BYTES, BUFFER_BYTES, SpillFile
from snugfit.sources import Source
from snugfit.torch_internals import bare_kernels
from snugfit.units import round_up


class Piece(NamedTuple):
    """A vTensor's bytes, away from the GPU."""

    start: int  # in its storage
    extent: range  # of the pool or the file
    on_drive: bool
    source: Source | None = None  # it is in a model's own file, and `extent` is of its storage


class _Part(NamedTuple):
    """A piece, cut to the GPU's bytes that go with it."""

    piece: Piece
    data: torch.Tensor


class Transfer(NamedTuple):
    event: Event  # follows its copies from or to the pool
    job: Future[None] | None  # its part on the drive
    work: Callable[[], None]  # of that job

    def has_succeeded(self) -> bool:
        job = self.job
        return (not job or (job.done() and not job.exception())) and self.event.query()


class Tiers:
    def __init__(self, gpu: Gpu, pool: PinnedPool, file: SpillFile) -> None:
        self.pool, self.file = pool, file
        self.sent_bytes = self.fetched_bytes = self.on_drive_bytes = self.peak_on_drive_bytes = 0
        self.fetched_from_drive_bytes = 0
        self.stall_seconds = 0.0  # spent waiting for the drive
        self._gpu = gpu
        self._down, self._up, self._drives = (gpu.new_stream() for _ in range(3))
        self._worker = ThreadPoolExecutor(1, "snugfit spill")  # in order, so reads follow writes

    def place(
        self, start: int, stop: int, source: Source | None, make_room: Callable[[], bool]
    ) -> list[Piece]:
        """Finds places for these bytes of a storage. `make_room` may free some of the pool."""
        pieces = []
        while start < stop:
            size_bytes = round_up(stop - start, ALIGNMENT_BYTES)
            if extent := self.pool.take(size_bytes):
                pieces.append(Piece(start, extent, False))
            elif make_room():
                continue
            else:
                pieces.append(self._place_on_drive(start, size_bytes, source))
            start += len(pieces[-1].extent)
        return pieces

    def free(self, pieces: list[Piece]) -> None:
        for _, extent, on_drive, source in pieces:
            if not source:
                (self.file.extents if on_drive else self.pool).give(extent)
                self.on_drive_bytes -= len(extent) * on_drive

    def send(self, pieces: list[Piece], data: torch.Tensor, start: int) -> Transfer:
        """`data` is a storage's bytes from `start` on."""
        parts = [part for part in _parts(pieces, data, start) if not part.piece.source]
        self.sent_bytes += sum([len(part.piece.extent) for part in parts])
        return self._start(self._down, parts)

    def fetch(self, pieces: list[Piece], data: torch.Tensor) -> Transfer:
        """Fills `data`, which is a storage's first bytes."""
        self.fetched_bytes += data.nbytes
        self.fetched_from_drive_bytes += sum([len(p.extent) for p in pieces if p.on_drive])
        return self._start(self._up, list(_parts(pieces, data, 0)))

    def fetch_again(self, failed: Transfer) -> Transfer:
        return failed._replace(job=self._submit(failed.work))

    def finish(self, transfer: Transfer) -> None:
        """Raises the drive's error, if there was one."""
        self._gpu.compute.wait_event(transfer.event)
        if transfer.job:
            self._await(transfer.job)

    def demote(self, piece: Piece, source: Source | None) -> list[Piece]:
        """Moves a piece from the pool to the drive. Its transfers must have been finished."""
        lower: list[Piece] = []
        while (done := sum(len(p.extent) for p in lower)) < len(piece.extent):
            lower.append(self._place_on_drive(piece.start + done, len(piece.extent) - done, source))
        parts = [] if source else list(_parts(lower, self.pool.view(piece.extent), piece.start))
        self._gpu.mark(self._gpu.compute).synchronize()

        def write() -> None:
            with bare_kernels():
                for lowered, data in parts:
                    self.file.buffer[: len(data)].copy_(data)
                    self.file.write(lowered.extent)

        try:
            self._await(self._submit(write))
        except BaseException:
            self.free(lower)
            raise
        self.free([piece])
        return lower

    def close(self) -> None:
        self._worker.shutdown()
        self.file.close()
        self.pool.close()

    def _place_on_drive(self, start: int, max_bytes: int, source: Source | None) -> Piece:
        if source:
            return Piece(start, range(start, start + min(max_bytes, BUFFER_BYTES)), True, source)
        extent = self.file.extents.take(min(max_bytes, BUFFER_BYTES))
        self.on_drive_bytes += len(extent)
        self.peak_on_drive_bytes = max(self.peak_on_drive_bytes, self.on_drive_bytes)
        return Piece(start, extent, True)

    def _start(self, stream: Stream, parts: list[_Part]) -> Transfer:
        gpu, is_down = self._gpu, stream is self._down
        ready = gpu.mark(gpu.compute)
        stream.wait_event(ready)
        for piece, data in parts:
            if not piece.on_drive:
                pinned = self.pool.view(piece.extent)
                gpu.copy(stream, *((pinned, data) if is_down else (data, pinned)))
        spilled = [part for part in parts if part.piece.on_drive]
        work = functools.partial(self._spill, ready, spilled, is_down)
        return Transfer(gpu.mark(stream), self._submit(work) if spilled else None, work)

    def _spill(self, ready: Event, parts: list[_Part], is_down: bool) -> None:
        gpu, stream, file = self._gpu, self._drives, self.file
        stream.wait_event(ready)
        with bare_kernels():
            for piece, data in parts:
                buffer = file.buffer[: len(data)]
                if not is_down:
                    file.read(piece.extent, piece.source)
                gpu.copy(stream, *((buffer, data) if is_down else (data, buffer)))
                gpu.mark(stream).synchronize()
                if is_down:
                    file.write(piece.extent)

    def _submit(self, job: Callable[[], None]) -> Future[None]:
        try:
            return self._worker.submit(job)
        except RuntimeError:  # Python is exiting, and has let the worker finish
            done: Future[None] = Future()
            job()
            done.set_result(None)
            return done

    def _await(self, job: Future[None]) -> None:
        started = time.perf_counter()
        try:
            job.result()
        finally:
            self.stall_seconds += time.perf_counter() - started


def _parts(pieces: list[Piece], data: torch.Tensor, start: int) -> Iterator[_Part]:
    """Of each piece that has some of `data`, which is a storage's bytes from `start` on."""
    size_bytes = data.nbytes
    for piece in pieces:
        first = piece.start - start
        if extent := piece.extent[: max(size_bytes - first, 0)]:
            is_whole = len(extent) == size_bytes
            own = data if is_whole else data[first : first + len(extent)]
            yield _Part(piece._replace(extent=extent), own)
