"""The peer for whole-tensor swapping, built the way such offloaders usually are.

Saved activations are written on background threads as soon as autograd saves them, once per
storage, by direct I/O and without a copy. Backward prefetches them in reverse order. A tensor whose
write has not begun when it is needed is never written.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from snugfit.system.drive import choose_swap_directory
from snugfit.units import MIB, round_up

_SMALLEST_BYTES = MIB // 2
_WINDOW_BYTES = 192 * MIB  # in flight, in either direction
_CHUNK_BYTES = 8 * MIB


class _Saved:
    """One storage. It is moved with the ends of the pages that it lies on, as direct I/O needs."""

    def __init__(self, storage: torch.UntypedStorage, offset: int) -> None:
        self.storage: torch.UntypedStorage | None = storage
        self.size_bytes = storage.nbytes()
        self.lead_bytes = storage.data_ptr() % mmap.PAGESIZE
        self.span_bytes = round_up(self.lead_bytes + self.size_bytes, mmap.PAGESIZE)
        self.offset = offset
        self.write: Future = Future()
        self.read: Future | None = None
        self.recalled = self.used = False


class Offloader(torch.autograd.graph.saved_tensors_hooks):
    """Wraps a whole step."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(self._pack, self._unpack)
        self._weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        self._fd = os.open(choose_swap_directory(None), os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
        self._threads = ThreadPoolExecutor(2)
        self._lock = threading.Lock()
        self.reads_into_heap = False  # where malloc is tuned, that spares it all page faults

    def __enter__(self) -> None:
        self._known: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
        self._stack: list[_Saved] = []
        self._writing: deque[_Saved] = deque()
        self._end = self._prefetched_bytes = 0
        super().__enter__()

    def _pack(self, tensor: torch.Tensor) -> object:
        storage = tensor.untyped_storage()
        if storage.nbytes() < _SMALLEST_BYTES or storage.data_ptr() in self._weights:
            return tensor.detach()
        version, reference = self._known.get(storage, (None, None))
        saved = reference() if version == tensor._version else None
        if saved is None:
            saved = _Saved(storage, self._end)
            self._end += saved.span_bytes
            self._known[storage] = (tensor._version, weakref.ref(saved))
            self._stack.append(saved)
            while self._writing and (
                self._writing[0].write.done()
                or sum(other.size_bytes for other in self._writing) > _WINDOW_BYTES
            ):
                self._writing.popleft().write.result()
            saved.write = self._threads.submit(self._write, saved)
            self._writing.append(saved)
        return saved, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def _unpack(self, packed: object) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        saved, dtype, *geometry = packed
        self._writing.clear()
        self._recall(saved)
        if not saved.used:
            saved.used = True
            self._prefetched_bytes -= saved.size_bytes
        while self._stack and (self._stack[-1].recalled or self._prefetched_bytes < _WINDOW_BYTES):
            self._recall(self._stack.pop())
        if saved.read:
            saved.read.result()
        return torch.empty(0, dtype=dtype).set_(saved.storage, *geometry)

    def _recall(self, saved: _Saved) -> None:
        if saved.recalled:
            return
        self._prefetched_bytes += saved.size_bytes
        with self._lock:
            saved.recalled = True
            if saved.storage is None:
                saved.read = self._threads.submit(self._read, saved, self._buffer(saved))
            else:
                saved.write.cancel()

    def _write(self, saved: _Saved) -> None:
        self._transfer(os.pwritev, saved.storage.data_ptr() - saved.lead_bytes, saved)
        with self._lock:
            if not saved.recalled:
                saved.storage = None

    def _buffer(self, saved: _Saved):
        """Aligned to a page."""
        if self.reads_into_heap:
            block = torch.empty(saved.span_bytes + mmap.PAGESIZE, dtype=torch.uint8)
            return block[-block.data_ptr() % mmap.PAGESIZE :].numpy()
        # Huge pages spare it page faults, and a mapping of its own keeps the heap from fragmenting.
        buffer = mmap.mmap(-1, saved.span_bytes, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer

    def _read(self, saved: _Saved, buffer) -> None:
        data = torch.frombuffer(
            buffer, dtype=torch.uint8, count=saved.size_bytes, offset=saved.lead_bytes
        )
        self._transfer(os.preadv, data.data_ptr() - saved.lead_bytes, saved)
        saved.storage = data.untyped_storage()

    def _transfer(self, call, address: int, saved: _Saved) -> None:
        for done in range(0, saved.span_bytes, _CHUNK_BYTES):
            if call is os.pwritev and saved.recalled:
                return
            size_bytes = min(_CHUNK_BYTES, saved.span_bytes - done)
            chunk = (ctypes.c_char * size_bytes).from_address(address + done)
            if call(self._fd, [chunk], saved.offset + done) != size_bytes:
                raise OSError("short transfer")
