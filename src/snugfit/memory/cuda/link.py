"""What the planner is told of the GPU and the tiers under it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from snugfit.memory.cuda.device import Gpu, Stream
from snugfit.memory.cuda.tiers import Tiers
from snugfit.plan.records import GpuModel, Machine
from snugfit.torch_internals import bare_kernels
from snugfit.units import MIB

PROBE_BYTES = 2 * MIB
_COPIES = 8

_UNTIMED_BYTES_PER_SECOND = 250e6  # assumed of the drive until it has been used


class Speeds(NamedTuple):
    """In bytes per second."""

    down: float
    up: float
    within: float


def measure_speeds(gpu: Gpu) -> Speeds:
    """On the compute stream, so nothing else needs ordering. It takes twice `PROBE_BYTES`."""

    def speed(copy: Callable[[], object], stream: Stream = gpu.compute) -> float:
        copy()
        started = gpu.mark(stream, timed=True)
        for _ in range(_COPIES):
            copy()
        ended = gpu.mark(stream, timed=True)
        ended.synchronize()
        return _COPIES * PROBE_BYTES * 1000 / max(started.elapsed_time(ended), 1e-3)

    with bare_kernels():
        one, other = torch.zeros(2, PROBE_BYTES, dtype=torch.uint8, device=gpu.device)
        host = gpu.pinned(PROBE_BYTES)
        return Speeds(
            speed(lambda: gpu.copy(gpu.compute, host, one)),
            speed(lambda: gpu.copy(gpu.compute, one, host)),
            speed(lambda: other.copy_(one)),
        )


def machine_for(
    room_bytes: int, speeds: Speeds, tiers: Tiers, allowed_bytes_per_second: float
) -> Machine:
    """The link counts as slower by the drive's time for the share of the bytes that reach it."""
    file, pool = tiers.file, tiers.pool
    moved_bytes = file.written_bytes + tiers.fetched_from_drive_bytes
    drive_speed = moved_bytes / file.seconds if file.seconds else _UNTIMED_BYTES_PER_SECOND
    share = max(
        tiers.peak_on_drive_bytes / max(tiers.peak_on_drive_bytes + pool.size_bytes, 1),
        min(tiers.fetched_from_drive_bytes / max(tiers.fetched_bytes, 1), 1),  # frozen weights too
    )
    down, up = (1 / (1 / speed + share / drive_speed) for speed in speeds[:2])
    return Machine(
        room_bytes,
        down,
        up,
        reservation_bytes=min(8 * MIB, room_bytes // 16),
        allowed_bytes_per_second=allowed_bytes_per_second,
        gpu=GpuModel(speeds.within, pool.size_bytes if pool.is_full else math.inf),
    )
