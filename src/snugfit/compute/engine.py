"""The device and the energy meter of one run."""

import contextlib
import time
from collections.abc import Iterator

from snugfit.compute.choosing import Request, choose
from snugfit.compute.opencl.driver import DeviceError, is_loaded
from snugfit.compute.sharing import Host, Sharing
from snugfit.compute.tuner import EnergyTuner
from snugfit.errors import warn
from snugfit.system.energy import Meter, open_meter
from snugfit.torch_internals import problem_with
from snugfit.units import format_size

# A way is judged on this many readings of a gauge, or of a counter's seconds.
_READINGS_PER_WINDOW = 10


class Compute:
    def __init__(self, request: Request) -> None:
        self.sharing: Sharing | None = None
        self.device = ""  # in words
        self.joules: float | None = None  # of the steps
        self._request = request
        self._meter: Meter | None = None

    @contextlib.contextmanager
    def running(self, host: Host) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if sharing := self._open(host):
                stack.enter_context(sharing.running())
                stack.callback(setattr, sharing, "device", None)  # which frees the driver's context
            if meter := open_meter():
                self._meter, self.joules = stack.enter_context(meter), 0.0
            if sharing and self._request.saves_energy and sharing.fixed_share is None:
                if meter:
                    window_seconds = _READINGS_PER_WINDOW * meter.sensor.period_seconds
                    sharing.energy_tuner = EnergyTuner(window_seconds)
                else:
                    _warn_of_no_energy("No energy sensor can be read (see `snugfit doctor`)")
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        meter, sharing = self._meter, self.sharing
        if meter is None or self.joules is None:
            yield
            return
        started, before, flops = time.monotonic(), meter.joules(), sharing.flops if sharing else 0
        yield
        after = meter.joules()
        if before is None or after is None:
            self.joules = None
            if sharing and sharing.energy_tuner:
                sharing.energy_tuner = None
                _warn_of_no_energy(f"The sensor {meter.sensor.name} has stopped measuring")
            return
        self.joules += after - before
        if sharing and sharing.energy_tuner:
            seconds = time.monotonic() - started
            sharing.energy_tuner.note_step(seconds, after - before, sharing.flops - flops)

    def _open(self, host: Host) -> Sharing | None:
        request = self._request
        if request.mode == "cpu":
            return None
        try:
            if problem := problem_with("compute"):
                raise DeviceError(problem)
            profile = choose(request)
            if not (is_loaded() or host.reserve(profile.driver_bytes)):
                size = format_size(profile.driver_bytes)
                raise DeviceError(f"the budget has no room for its driver, which takes {size}")
            self.sharing = sharing = Sharing(profile.open(), host, request.share)
        except DeviceError as error:
            if request.mode != "auto":
                warn(f"Training on the CPU alone, since OpenCL cannot be used: {error}.")
            return None
        self.device = f"{profile.identity.name} ({profile.sharing} memory)"
        sharing.on_first_use = lambda: warn(
            f"Heavy operators are shared with {profile.identity.name!r}, so results may differ "
            "from plain PyTorch's in their last bits."
        )
        return sharing


def _warn_of_no_energy(reason: str) -> None:
    warn(f"{reason}, so the device's share is tuned for speed, and not for energy.")
