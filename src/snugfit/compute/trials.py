"""Times a few typical pieces of training on the CPU, on the device, and on both."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from snugfit.compute.opencl.device import Device
from snugfit.compute.opencl.driver import DeviceError
from snugfit.compute.sharing import Sharing, Unmanaged
from snugfit.system.energy import Meter

Work = Callable[[], object]

# Each way's fixed share. Together, it is tuned.
WAYS = {"cpu": 0.0, "device": 1.0, "together": None}

_SETTLING_CALLS = 4  # for the tuner
_ROUNDS = 3  # the ways take turns, so that heat and load hit all alike


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One call of some work, one way."""

    way: str
    seconds: float
    joules: float | None
    copied_bytes: int
    device_share: float  # of the flops of the operators that can be shared


def _product() -> tuple[Work, int]:
    left, right = torch.randn(1024, 768), torch.randn(768, 3072)
    return lambda: left @ right, len(left)


def _training(model: nn.Module, *shape: int) -> tuple[Work, int]:
    batch, optimizer = torch.randn(shape), torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, len(batch)


def _transformer() -> tuple[Work, int]:
    layer = nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True)
    return _training(layer, 8, 128, 512)


def _convolutions() -> tuple[Work, int]:
    blocks = [
        nn.Sequential(nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU())
        for _ in range(2)
    ]
    return _training(nn.Sequential(*blocks), 16, 128, 28, 28)


# Each makes its work, and says how many samples a call has.
WORKLOADS: dict[str, Callable[[], tuple[Work, int]]] = {
    "matrix product": _product,
    "transformer layer": _transformer,
    "convolution block": _convolutions,
}


def race(
    work: Work, device: Device | None, meter: Meter | None, seconds: float, ways: list[str]
) -> list[Trial]:
    """Runs each way for about so many seconds."""
    runners = [_Runner(work, way, device, meter) for way in ways]
    for _ in range(_ROUNDS):
        for runner in runners:
            runner.take_turn(seconds / _ROUNDS)
    return [runner.trial() for runner in runners]


def large_product_speedup(device: Device) -> float:
    alone, together = race(_product()[0], device, None, 0.5, ["cpu", "together"])
    return alone.seconds / together.seconds


class _Runner:
    def __init__(self, work: Work, way: str, device: Device | None, meter: Meter | None) -> None:
        self._work, self._way, self._meter = work, way, meter
        self._sharing = Sharing(device, Unmanaged(), WAYS[way]) if device and way != "cpu" else None
        self._seconds: list[float] = []
        self._joules: float | None = 0.0 if meter else None
        with self._running():
            for _ in range(_SETTLING_CALLS if way == "together" else 1):
                work()
        if sharing := self._sharing:
            sharing.moved_bytes = sharing.flops = sharing.device_flops = 0

    def take_turn(self, seconds: float) -> None:
        with self._running():
            before = self._meter.joules() if self._meter else None
            while seconds > 0:
                started = time.perf_counter()
                self._work()
                self._seconds.append(time.perf_counter() - started)
                seconds -= self._seconds[-1]
            after = self._meter.joules() if self._meter else None
        if self._joules is None or before is None or after is None:
            self._joules = None
        else:
            self._joules += after - before

    def trial(self) -> Trial:
        sharing, calls = self._sharing, len(self._seconds)
        if sharing and not sharing.device:
            raise DeviceError("it failed in mid-run")
        return Trial(
            way=self._way,
            seconds=statistics.median(self._seconds),
            joules=self._joules / calls if self._joules else None,
            copied_bytes=sharing.moved_bytes // calls if sharing else 0,
            device_share=sharing.device_flops / sharing.flops if sharing else 0,
        )

    def _running(self) -> AbstractContextManager[None]:
        return self._sharing.running() if self._sharing else nullcontext()
