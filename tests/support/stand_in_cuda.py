"""A `Gpu` whose tensors are the CPU's. Only streams, events and the allocator are replaced.

Each side stream is a thread that copies after a random delay. Operators run on the calling thread,
so what a real compute stream might not have done yet is imitated, from vector clocks:

- Memory that was allocated since a stream last waited for the compute stream is poison to it.
- The host sees an event's time only once it has waited itself. With `lag=1`, the same goes for a
  copy into pinned memory.
"""

import collections
import contextlib
import ctypes
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import snugfit.runtime
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cuda.device import Gpu, Span, Usage
from snugfit.torch_internals import storage_address, tensor_address
from snugfit.units import MIB

ALLOCATIONS = "allocations"  # a key of the clocks, beside the streams


def build_allocator(folder):
    root, library = Path(torch.__file__).parent, folder / "allocator.so"
    source = Path(__file__).with_name("stand_in_allocator.cpp")
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    subprocess.run(["c++", *flags, source, "-lc10", "-o", library], check=True)
    return library


class Event:
    def __init__(self, gpu, clock, done):
        self.clock, self.done, self._gpu, self._seconds = clock, done, gpu, time.perf_counter()

    def query(self):
        if random.random() < self._gpu.lag or (self.done and not self.done.done()):
            return False
        self._gpu.tell_host(self.clock)
        return True

    def synchronize(self):
        if self._gpu.may_wait():
            self.wait()
            self._gpu.tell_host(self.clock)

    def wait(self):
        return self.done and self.done.result()

    def elapsed_time(self, end):
        if end.clock - self._gpu.host_clock:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._seconds - self._seconds)


class Stream:
    def __init__(self, gpu, *, is_side):
        self.clock = collections.Counter()
        self._gpu, self._thread = gpu, ThreadPoolExecutor(1) if is_side else None

    def wait_event(self, event):
        if self._gpu.may_wait():
            self.clock |= event.clock
            self.queue(event.wait)

    def queue(self, work):
        """Returns a future, unless it is done already."""
        self.clock[self] += 1
        if not self._thread:
            self.clock[ALLOCATIONS] = self._gpu.allocator.allocations_so_far()
            work()
            return None
        return self._thread.submit(work)


class StandIn(Gpu):
    """Once made, it has every new CPU tensor of the process.

    `sharing` is None for a card. For shared memory it says whether the kernel counts it.
    """

    def __init__(self, library, total_mib=640, sharing=None, delays=(0, 0.001), lag=0.5):
        self.device, self.name = torch.device("cpu"), "a stand-in"
        self.total_bytes, self.shares_memory = total_mib * MIB, sharing is not None
        self.generator = torch.default_generator
        self.delays, self.lag = delays, lag  # the chance that a finished event looks unfinished
        self.skipped_wait = None  # a file's name and a line
        self.host_clock = collections.Counter()
        self.compute = Stream(self, is_side=False)
        self.slabs = []  # of pinned memory: what the host sees, and what copies see
        self._current = threading.local()
        self._unseen, self._lock = collections.defaultdict(collections.deque), threading.Lock()

        self.allocator = allocator = ctypes.CDLL(str(library))
        allocator.usage.restype = ctypes.POINTER(ctypes.c_int64 * 5)
        allocator.born.argtypes = allocator.set_cap.argtypes = (ctypes.c_int64,)
        allocator.make_resident.argtypes = (ctypes.c_int64,)
        allocator.install(ctypes.c_int64(self.total_bytes), ctypes.c_int64(bool(sharing)))
        snugfit.runtime.Gpu = lambda: self
        adopt = Adopter.adopt  # the core knows a GPU's tensors by their device
        Adopter.adopt = lambda adopter, tensors: adopt(
            adopter, [tensor for tensor in tensors if not self.owns(tensor.untyped_storage())]
        )

        write = torch._C.PyTorchFileWriter.write_record

        def write_record(file, name, data, size_bytes):
            """As `torch.save` does for a storage that is not on the CPU."""
            if isinstance(data, torch.UntypedStorage) and size_bytes:
                host = torch.from_numpy(np.empty(data.size(), np.uint8)).untyped_storage()
                data = host.copy_(data, False)
            write(file, name, data, size_bytes)

        torch._C.PyTorchFileWriter.write_record = write_record

    def owns(self, storage):
        try:
            address = storage_address(storage) if storage.device == self.device else 1
        except RuntimeError:  # zeros that have no memory
            return True
        return not address or bool(self.allocator.born(address))

    def set_state(self, generator, state):
        generator.set_state(state)

    def current_stream(self):
        return getattr(self._current, "stream", self.compute)

    def is_current(self, stream):
        return self.current_stream() is stream

    def new_stream(self):
        return Stream(self, is_side=True)

    @contextlib.contextmanager
    def on(self, stream):
        before, self._current.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._current.stream = before

    def copy(self, stream, to, source):
        """It keeps no tensor alive, as a real copy would not."""
        size_bytes, ends = to.nbytes, (tensor_address(to), tensor_address(source))
        assert source.nbytes == size_bytes
        known = (stream.clock | self.host_clock)[ALLOCATIONS]
        is_side = stream is not self.compute
        is_early = is_side and max(map(self.allocator.born, ends)) > known
        target, origin = map(self._as_copies_see, ends)

        def work():
            time.sleep(random.uniform(*self.delays) * is_side)
            if is_early:
                ctypes.memset(target, 0xFF, size_bytes)
            else:
                ctypes.memmove(target, origin, size_bytes)

        stream.queue(work)
        if target != ends[0]:
            self._unseen[stream].append((stream.clock[stream], ends[0], target, size_bytes))

    def mark(self, stream, *, timed=False):
        done = stream.queue(lambda: None)
        return Event(self, stream.clock.copy(), done)

    def pinned(self, size_bytes):
        assert size_bytes.bit_count() == 1, "torch would round it up"
        slab = np.full(size_bytes, 0xFF, np.uint8)
        if self.lag == 1:  # which doubles the memory that the pool takes
            self.slabs.append((slab, slab.copy()))
        return torch.from_numpy(slab)

    def release_pinned(self):
        pass

    def usage(self):
        return Usage(*self.allocator.usage().contents)

    def large_segments(self):
        rows, segments = (
            np.empty((self.total_bytes // MIB, 4), np.int64),
            collections.defaultdict(list),
        )
        for segment, *span in rows[: self.allocator.list_blocks(rows.ctypes)].tolist():
            segments[segment].append(Span(*span))
        return list(segments.values())

    def free_bytes(self):
        return self.total_bytes - self.usage().reserved_bytes

    def set_cap(self, cap_bytes):
        self.allocator.set_cap(
            self.total_bytes if cap_bytes is None else min(cap_bytes, self.total_bytes)
        )

    def release_cache(self):
        self.allocator.empty_cache()

    def may_wait(self):
        caller = sys._getframe(2)
        return (Path(caller.f_code.co_filename).name, caller.f_lineno) != self.skipped_wait

    def tell_host(self, clock):
        with self._lock:
            self.host_clock |= clock
            for stream, copies in self._unseen.copy().items():
                while copies and copies[0][0] <= clock[stream]:
                    ctypes.memmove(*copies.popleft()[1:])

    def _as_copies_see(self, address):
        for hosts, own in self.slabs:
            if 0 <= (offset := address - hosts.ctypes.data) < len(hosts):
                return own.ctypes.data + offset
        return address
