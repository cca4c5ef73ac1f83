"""Runs steps on one device, while the caller does something else."""

import contextlib
import ctypes
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.compute.opencl.buffers import ARM_IMPORT, Buffers, Reserve, Route
from snugfit.compute.opencl.driver import DeviceError, Identity, device_of, opencl
from snugfit.compute.opencl.launches import Pace, whole
from snugfit.compute.opencl.variants import VARIANTS, encode, is_thin
from snugfit.compute.products import FLOAT_BYTES, Matrix, Product, Softmax, Step
from snugfit.system.forks import at_fork

# A signalling NaN, which no arithmetic gives. If it is still there, the kernel has not run.
_UNWRITTEN = 0x7FA5C3D2

# Kernels count floats in 32 bits, and add a few offsets before they check one.
_MAX_BYTES = 2**29 * FLOAT_BYTES

_GROUPS_PER_UNIT = 4  # that keep a compute unit busy


@dataclass(frozen=True)
class Program:
    variant: str
    binary: bytes = b""  # if there is none, it is built from its source


@dataclass
class Launch:
    """Both are known once the device has finished."""

    seconds: float = 0.0
    moved_bytes: int = 0


@dataclass
class Queued:
    """What has been enqueued on one set of buffers."""

    buffers: Buffers
    tally: Any  # a number on the device, to which each work-group adds 1 as it ends
    groups: int = 0
    flops: int = 0
    events: list[Any] = field(default_factory=list)


def _unlimited(size_bytes: int) -> bool:
    return True


class Device:
    def __init__(self, identity: Identity, route: Route, wide: Program, thin: Program) -> None:
        self.identity, self.route = identity, route
        self.longest_seconds = 0.0  # of a launch, by the device's clock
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
            self.pace = Pace(_GROUPS_PER_UNIT * device.max_compute_units)
            # Intel's driver does not give a kernel's program back once that has been released.
            self._programs = {program: self._build(program) for program in {wide, thin}}
            self._kernels = {
                program: {
                    Product: cl.Kernel(built, "multiply"),
                    Softmax: cl.Kernel(built, "softmax"),
                }
                for program, built in self._programs.items()
            }
        _open_devices.add(self)

    def compiled(self) -> Program:
        """The program for wide products, with its binary."""
        with self._failures():
            [binary] = self._programs[self._wide].binaries
        return Program(self._wide.variant, bytes(binary))

    @contextlib.contextmanager
    def running(
        self, steps: Sequence[Step], reserve: Reserve = _unlimited, *, copy: bool = False
    ) -> Iterator[Launch]:
        """The device works during the block. However that ends, it has then let go of all memory.

        The steps run in order, and write their results' memory completely.
        """
        launch, started = Launch(), time.perf_counter()
        marks = [_first_element(matrix) for step in steps for matrix in step.written]
        for mark in marks:
            mark.value = _UNWRITTEN
        with self.lending(steps, Route.COPY if copy else self.route, reserve) as queued:
            events, ended_groups = queued.events, np.zeros(1, np.int32)
            with self._failures():
                for step in steps:
                    self.enqueue(step, queued)
                events += queued.buffers.synchronize()
                reading = self._queue, ended_groups, queued.tally
                events.append(self._cl.enqueue_copy(*reading, is_blocking=False))
                self._queue.flush()
            enqueued = time.perf_counter()
            yield launch
            with self._failures():
                self._cl.wait_for_events(events)
                if status := min(event.command_execution_status for event in events):
                    raise DeviceError(f"a command ended with status {status}")
                busy_seconds = (events[-1].profile.end - events[0].profile.queued) / 1e9
                longest = max(event.profile.end - event.profile.start for event in events) / 1e9
                self.longest_seconds = max(self.longest_seconds, longest)
                queued.buffers.copy_back()
        if any(mark.value == _UNWRITTEN for mark in marks):
            raise DeviceError("it reported success, but wrote no result")
        if ended_groups[0] != queued.groups:
            raise DeviceError("it reported success, but stopped before the end of a result")
        # Some drivers' clocks are wrong, so the host's sets the bounds.
        max_seconds = time.perf_counter() - started
        busy_seconds = busy_seconds if busy_seconds > 0 else max_seconds
        launch.seconds = min(enqueued - started + busy_seconds, max_seconds)
        launch.moved_bytes = queued.buffers.moved_bytes
        self.pace.learn(queued.flops, launch.seconds)

    @contextlib.contextmanager
    def lending(
        self, steps: Sequence[Step], route: Route, reserve: Reserve = _unlimited
    ) -> Iterator[Queued]:
        queued = Queued(Buffers(self._queue, reserve), None)
        try:
            with self._failures():
                queued.tally = self._small_buffer(bytes(4), self._cl.mem_flags.READ_WRITE)
                queued.buffers.lend(steps, route)
            yield queued
        finally:
            for event in queued.events[-1:]:  # after a flush, Mesa 22's `finish` waits for nothing
                with contextlib.suppress(self._cl.Error):
                    event.wait()
            with contextlib.suppress(self._cl.Error):
                self._queue.finish()
            with contextlib.suppress(self._cl.Error):
                queued.buffers.release()

    def enqueue(self, step: Step, queued: Queued) -> Any:
        """Returns its last launch's event."""
        cl, buffers = self._cl, queued.buffers
        step = step.row_major if isinstance(step, Product) else step
        program = self._thin if is_thin(step) else self._wide
        variant, kernel = VARIANTS[program.variant], self._kernels[program][type(step)]
        encoded, work = encode(step, lambda memory: buffers.around(memory)[1]), variant.work(step)
        tensors = [buffers.around(matrix.memory)[0] for matrix in step.matrices]
        spans = list(self.pace.cut(work) if variant.family == "gpu" else whole(work))
        for span in spans:
            record = self._small_buffer(struct.pack("4i", *span) + encoded, cl.mem_flags.READ_ONLY)
            with self._lock:
                kernel.set_args(record, *tensors, queued.tally)
                sizes = variant.work_sizes(span)
                queued.events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes))
            self._queue.flush()  # or a driver might make one job of several
            queued.groups += span.groups
        queued.flops += self.pace.flops_of(work)
        return queued.events[-1]

    def _small_buffer(self, data: bytes, access: int) -> Any:
        return self._cl.Buffer(
            self._context, access | self._cl.mem_flags.COPY_HOST_PTR, hostbuf=data
        )

    def _build(self, program: Program) -> Any:
        cl = self._cl
        if program.binary:
            unbuilt = cl.Program(self._context, [self._device], [program.binary])
        else:
            unbuilt = cl.Program(self._context, VARIANTS[program.variant].source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return unbuilt.build(["-cl-std=CL1.2"], cache_dir=False)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise DeviceError(str(error).partition("\n")[0]) from error


def _first_element(result: Matrix) -> ctypes.c_uint32:
    return ctypes.c_uint32.from_address(result.memory.start + result.offset * FLOAT_BYTES)


def _abandon_parents_devices() -> None:
    """To release them in a forked child could hang, or end the parent's context."""
    for device in _open_devices:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


_open_devices: weakref.WeakSet[Device] = weakref.WeakSet()
at_fork(after_in_child=_abandon_parents_devices)
