"""Runs products on one device, while the caller does something else."""

import contextlib
import ctypes
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from snugfit.compute.opencl.buffers import ARM_IMPORT, Buffers, Reserve, Route
from snugfit.compute.opencl.driver import DeviceError, Identity, device_of, opencl
from snugfit.compute.opencl.variants import VARIANTS, encode, is_thin, matrices
from snugfit.compute.products import FLOAT_BYTES, Product
from snugfit.system.forks import at_fork

# A signalling NaN, which no arithmetic gives. If it is still there, the kernel has not run.
_UNWRITTEN = 0x7FA5C3D2

# Kernels count floats in 32 bits, and add a few offsets before they check one.
_MAX_BYTES = 2**29 * FLOAT_BYTES


@dataclass(frozen=True)
class Program:
    variant: str
    binary: bytes = b""  # if there is none, it is built from its source


@dataclass
class Launch:
    """Both are known once the device has finished."""

    seconds: float = 0.0
    moved_bytes: int = 0


def _unlimited(size_bytes: int) -> bool:
    return True


class Device:
    def __init__(self, identity: Identity, route: Route, wide: Program, thin: Program) -> None:
        self.identity, self.route = identity, route
        self._cl = cl = opencl()
        self._lock = threading.Lock()  # a kernel's arguments are shared until it is enqueued
        with self._failures():
            self._device = device = device_of(identity)
            self._context = context = cl.Context([device])
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(context, properties=timed)
            # Of one tensor. Three may overlap, and so share a buffer of whole pages.
            self.max_bytes = min(device.max_mem_alloc_size // 4, _MAX_BYTES)
            self.offers_import = ARM_IMPORT in device.extensions.split()
            self._wide, self._thin = wide, thin
            self._kernels = {program: self._build(program) for program in {wide, thin}}
        _open_devices.add(self)

    def compiled(self) -> Program:
        """The program for wide products, with its binary."""
        with self._failures():
            [binary] = self._kernels[self._wide].program.binaries
        return Program(self._wide.variant, bytes(binary))

    @contextlib.contextmanager
    def running(
        self, products: Sequence[Product], reserve: Reserve = _unlimited, *, copy: bool = False
    ) -> Iterator[Launch]:
        """The device works during the block. However that ends, it has then let go of all memory.

        The products write their results' memory completely.
        """
        launch, started = Launch(), time.perf_counter()
        marks = [_first_element(product) for product in products]
        for mark in marks:
            mark.value = _UNWRITTEN
        with self.lending(products, Route.COPY if copy else self.route, reserve) as buffers:
            with self._failures():
                events = [self.enqueue(product, buffers) for product in products]
                events += buffers.synchronize()
                self._queue.flush()
            enqueued = time.perf_counter()
            yield launch
            with self._failures():
                self._queue.finish()
                if status := min(event.command_execution_status for event in events):
                    raise DeviceError(f"a command ended with status {status}")
                busy_seconds = (events[-1].profile.end - events[0].profile.queued) / 1e9
                buffers.copy_back()
        if any(mark.value == _UNWRITTEN for mark in marks):
            raise DeviceError("it reported success, but wrote no result")
        # Some drivers' clocks are wrong, so the host's sets the bounds.
        max_seconds = time.perf_counter() - started
        launch.seconds = min(enqueued - started + max(busy_seconds, 0), max_seconds)
        launch.moved_bytes = buffers.moved_bytes

    @contextlib.contextmanager
    def lending(
        self, products: Sequence[Product], route: Route, reserve: Reserve = _unlimited
    ) -> Iterator[Buffers]:
        buffers = Buffers(self._queue, reserve)
        try:
            with self._failures():
                buffers.lend(products, route)
            yield buffers
        finally:
            with contextlib.suppress(self._cl.Error):
                self._queue.finish()
            with contextlib.suppress(self._cl.Error):
                buffers.release()

    def enqueue(self, product: Product, buffers: Buffers) -> Any:
        """Returns the kernel's event."""
        cl, product = self._cl, product.row_major
        program = self._thin if is_thin(product) else self._wide
        encoded = encode(product, lambda memory: buffers.around(memory)[1])
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        record = cl.Buffer(self._context, flags, hostbuf=encoded)
        tensors = [buffers.around(matrix.memory)[0] for matrix in matrices(product)]
        kernel, sizes = self._kernels[program], VARIANTS[program.variant].work_sizes(product)
        with self._lock:
            kernel.set_args(record, *tensors)
            return cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes)

    def _build(self, program: Program) -> Any:
        cl = self._cl
        if program.binary:
            unbuilt = cl.Program(self._context, [self._device], [program.binary])
        else:
            unbuilt = cl.Program(self._context, VARIANTS[program.variant].source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Kernel(unbuilt.build(["-cl-std=CL1.2"], cache_dir=False), "multiply")

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise DeviceError(str(error).partition("\n")[0]) from error


def _first_element(product: Product) -> ctypes.c_uint32:
    result = product.result
    return ctypes.c_uint32.from_address(result.memory.start + result.offset * FLOAT_BYTES)


def _abandon_parents_devices() -> None:
    """To release them in a forked child could hang, or end the parent's context."""
    for device in _open_devices:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


_open_devices: weakref.WeakSet[Device] = weakref.WeakSet()
at_fork(after_in_child=_abandon_parents_devices)
