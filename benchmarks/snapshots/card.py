"""Imitates an SD card with a cold cache: every read and write waits in one queue."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from unittest import mock

import torch

READ_BYTES_PER_SECOND, WRITE_BYTES_PER_SECOND = 90e6, 40e6

_REQUEST_SECONDS = 0.0005  # for each read


class Card:
    """Reads block. Writes are queued, as in the page cache, and a sync waits for them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def occupy(self, seconds: float) -> float:
        with self._lock:
            self._free_at = max(self._free_at, time.perf_counter()) + seconds
            return self._free_at

    def wait(self, seconds: float = 0) -> None:
        time.sleep(max(self.occupy(seconds) - time.perf_counter(), 0))


@contextlib.contextmanager
def on_card() -> Iterator[None]:
    card, write, preadv, fsync = Card(), os.write, os.preadv, os.fsync

    def slow_write(fd, data):
        card.occupy((count := write(fd, data)) / WRITE_BYTES_PER_SECOND)
        return count

    def slow_read(fd, buffers, offset):
        card.wait(_REQUEST_SECONDS + sum(map(len, buffers)) / READ_BYTES_PER_SECOND)
        return preadv(fd, buffers, offset)

    def slow_sync(fd):
        fsync(fd)
        card.wait()

    with mock.patch.multiple(os, write=slow_write, preadv=slow_read, fsync=slow_sync):
        yield


def torch_save(state: dict, file) -> None:
    """Through `os.write`, where the card sees it."""

    class Through:
        def write(self, data):
            return os.write(file.fileno(), data)

        def flush(self):
            pass

    torch.save(state, Through())
