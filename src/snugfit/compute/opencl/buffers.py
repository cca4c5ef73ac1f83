"""Lends host memory to a device, for the length of one operator."""

import contextlib
import ctypes
import enum
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

from snugfit.compute.opencl.driver import extension_function, opencl
from snugfit.compute.opencl.regions import Region, has_pages_to_itself, regions_of
from snugfit.compute.products import Step

ARM_IMPORT = "cl_arm_import_memory_host"

_IMPORT_MEMORY = ctypes.CFUNCTYPE(
    c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, POINTER(c_int32)
)

# A ctypes array would need a type for each length.
_MEMORY_VIEW = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


class Route(str, enum.Enum):
    """How a device reaches a tensor."""

    IMPORT = "import"  # clImportMemoryARM
    HOST_POINTER = "host pointer"
    COPY = "copy"


class NoRoomError(Exception):
    """A copy does not fit in the budget."""


# Makes room for a copy of so many bytes, and says whether it could.
Reserve = Callable[[int], bool]


class Buffers:
    def __init__(self, queue: Any, reserve: Reserve) -> None:
        self.moved_bytes = 0  # between host and device
        self._cl, self._queue, self._reserve = opencl(), queue, reserve
        self._lent: dict[Region, tuple[Any, Route]] = {}

    def lend(self, steps: Sequence[Step], route: Route) -> None:
        """Whatever cannot take this route is copied."""
        regions = regions_of(steps, whole_pages=route is not Route.COPY)
        for region in regions:
            buffer = None
            if route is Route.HOST_POINTER:
                buffer = self._on_host_pointer(region)
            elif route is Route.IMPORT and has_pages_to_itself(region, regions):
                buffer = self._imported(region)  # Mali imports no page twice
            if buffer:
                self._lent[region] = buffer, route
            else:
                self._copy_in(region)

    def around(self, memory: range) -> tuple[Any, int]:
        """The buffer that holds a tensor, and the address at which it starts."""
        region = next(region for region in self._lent if region.covers(memory))
        return self._lent[region][0], region.memory.start

    def synchronize(self) -> list[Any]:
        """Enqueues what makes shared results visible to the host, and returns its events."""
        events: list[Any] = []
        for (memory, is_written), (buffer, route) in self._lent.items():
            if is_written and route is Route.HOST_POINTER:  # an import may not be mapped
                mapped, event = self._map(buffer, memory, self._cl.map_flags.READ, waits=False)
                events += event, mapped.base.release(self._queue)
        return events

    def copy_back(self) -> None:
        for (memory, is_written), (buffer, route) in self._lent.items():
            if is_written and route is Route.COPY:
                with self._mapped(buffer, memory, self._cl.map_flags.READ) as address:
                    ctypes.memmove(memory.start, address, len(memory))

    def release(self) -> None:
        """A driver may pin the pages of a buffer, which the budget must be free to move."""
        while self._lent:
            _, (buffer, _) = self._lent.popitem()
            buffer.release()

    def _flags(self, region: Region) -> int:
        flags = self._cl.mem_flags
        return int(flags.READ_WRITE if region.is_written else flags.READ_ONLY)

    def _on_host_pointer(self, region: Region) -> Any:
        """None if the driver refuses, as it may for pages that are write-protected."""
        cl, memory = self._cl, region.memory
        flags = self._flags(region) | cl.mem_flags.USE_HOST_PTR
        view = _MEMORY_VIEW(memory.start, len(memory), _WRITABLE)
        with contextlib.suppress(cl.Error):
            return cl.Buffer(self._queue.context, flags, hostbuf=view)

    def _imported(self, region: Region) -> Any:
        """None if the driver refuses."""
        queue, memory, status = self._queue, region.memory, c_int32()
        import_memory = extension_function(queue.device, "clImportMemoryARM", _IMPORT_MEMORY)
        handle = import_memory(
            queue.context.int_ptr, self._flags(region), None, memory.start, len(memory), status
        )
        return None if status.value else self._cl.Buffer.from_int_ptr(handle, retain=False)

    def _copy_in(self, region: Region) -> None:
        """The CPU copies, so the tensor need not be pinned. Results too, which takes their room."""
        cl, memory = self._cl, region.memory
        if not self._reserve(len(memory)):
            raise NoRoomError
        flags = self._flags(region) | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._queue.context, flags, len(memory))
        self._lent[region] = buffer, Route.COPY
        with self._mapped(buffer, memory, cl.map_flags.WRITE_INVALIDATE_REGION) as address:
            ctypes.memmove(address, memory.start, len(memory))

    @contextlib.contextmanager
    def _mapped(self, buffer: Any, memory: range, flags: int) -> Iterator[int]:
        mapped, _ = self._map(buffer, memory, flags, waits=True)
        try:
            yield mapped.ctypes.data
            self.moved_bytes += len(memory)
        finally:
            mapped.base.release(self._queue)

    def _map(self, buffer: Any, memory: range, flags: int, *, waits: bool) -> Any:
        return self._cl.enqueue_map_buffer(
            self._queue, buffer, flags, 0, len(memory), "u1", is_blocking=waits
        )
