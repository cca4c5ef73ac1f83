"""Runs each heavy operator on torch's CPU kernel and on the device, at once."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Protocol

import torch

from snugfit.compute.jobs import JOBS, Job
from snugfit.compute.opencl.buffers import NoRoomError
from snugfit.compute.opencl.device import Device
from snugfit.compute.opencl.driver import DeviceError
from snugfit.compute.tuner import EnergyTuner, Timing, Tuner, Way
from snugfit.errors import warn
from snugfit.torch_internals import bare_kernels, overriding
from snugfit.trace.choices import current_choices

# Below this, a launch costs more than it saves.
MIN_FLOPS = 2 * 256**3


class Host(Protocol):
    """Whoever may move tensors' memory."""

    def pinning(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[bool]:
        """Keeps these, and what this thread allocates, where they are. False if it cannot."""

    def reserve(self, size_bytes: int) -> bool:
        """Makes room for a driver's copies, until the pinning ends. False if there is none."""


class Unmanaged:
    """The `Host` of a process with no budget."""

    def pinning(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    def reserve(self, size_bytes: int) -> bool:
        return True


class _ThreadState(threading.local):
    is_busy = False  # so the operators that it meets are the CPU's part of another


class Sharing:
    def __init__(
        self, device: Device, host: Host, share: float | None = None, min_flops: int = MIN_FLOPS
    ) -> None:
        """With no `share`, each shape's is tuned."""
        self.device: Device | None = device  # None once it has failed
        self.fixed_share = share
        self.energy_tuner: EnergyTuner | None = None
        self.on_first_use: Callable[[], None] = lambda: None
        self.device_ops = self.moved_bytes = 0
        self.flops = self.device_flops = 0  # of the operators that could be shared
        self._host, self._min_flops = host, min_flops
        self._tuner, self._thread, self._process = Tuner(), _ThreadState(), os.getpid()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with overriding(JOBS, self._handle):
            yield

    def _handle(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], alone: Callable[[], Any]
    ) -> Any:
        device, thread = self.device, self._thread
        if thread.is_busy or device is None or os.getpid() != self._process:
            return alone()
        try:
            thread.is_busy = True
            with bare_kernels():
                job = JOBS[name](*args, **kwargs)
            if not job or job.launch_flops < self._min_flops:
                return alone()
            if job.largest_bytes > device.max_bytes:
                return alone()
            try:
                return self._run(job, device, alone)
            except DeviceError as error:
                self.device, problem = None, str(error)
            del job  # and its results
            warn(
                f"The OpenCL device {device.identity.name!r} failed: {problem}. The operator is "
                "redone on the CPU, and training goes on there."
            )
            return alone()
        finally:
            thread.is_busy = False

    def _run(self, job: Job, device: Device, alone: Callable[[], Any]) -> Any:
        started, key, choices = perf_counter(), job.key, current_choices()
        is_recomputed, shared = key in choices, None
        if count := job.count_for(choices[key] if is_recomputed else self._share(job, key)):
            with bare_kernels(), self._host.pinning(job.operands) as is_pinned:
                # Recomputing must give the same bits, so where memory may move, it uses copies.
                if is_pinned or is_recomputed:
                    shared = self._split(job, device, count, copy=not is_pinned)
        result, cpu_seconds, device_seconds = shared or (alone(), 0.0, 0.0)
        choices[key] = share = count / job.units if shared else 0
        paces = [
            part / job.flops for part in (perf_counter() - started, cpu_seconds, device_seconds)
        ]
        if count and not shared:
            self._tuner.note_refusal(key, count / job.units, paces[0])
        else:
            self._tuner.learn(key, Timing(share, *paces))
        self.flops += job.flops
        self.device_flops += round(share * job.flops)
        return result

    def _share(self, job: Job, key: Hashable) -> float:
        if self.fixed_share is not None:
            return self.fixed_share
        way = self.energy_tuner.way if self.energy_tuner else Way.TOGETHER
        if way is Way.TOGETHER:
            return self._tuner.share(key, can_split=job.can_split)
        return float(way is Way.DEVICE)

    def _split(
        self, job: Job, device: Device, count: int, *, copy: bool
    ) -> tuple[Any, float, float] | None:
        """The result, and the CPU's and the device's seconds. None if torch must do it all.

        Sharing takes more memory, for copies and for torch's part of a result. And torch may refuse
        a part where it takes the whole, since it picks its kernel by the number of images.
        """
        try:
            with device.running(job.begin(count), self._host.reserve, copy=copy) as launch:
                started = perf_counter()
                if count < job.units:
                    job.run_rest(count)
                cpu_seconds = perf_counter() - started
        except (NoRoomError, RuntimeError):
            job.discard()
            return None
        self.device_ops += 1
        self.moved_bytes += launch.moved_bytes
        if self.device_ops == 1:
            self.on_first_use()
        return job.finish(), cpu_seconds, launch.seconds
