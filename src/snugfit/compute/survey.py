"""Every device of this machine, and what it is good for."""

from dataclasses import dataclass

from snugfit.compute.opencl.driver import DeviceError, Identity
from snugfit.compute.probe import WORTHWHILE_SPEEDUP, list_devices, measure_speedup, probe


@dataclass(frozen=True)
class Finding:
    name: str
    kind: str
    driver: str
    sharing: str | None = None  # "shared" or "copied", if it has passed the probe
    speedup: float | None = None  # of a GPU, as `measure_speedup` gives it
    problem: str | None = None

    @property
    def pays(self) -> bool:
        return (self.speedup or 0) >= WORTHWHILE_SPEEDUP


def survey(*, races: bool = True) -> tuple[list[Finding], str | None]:
    """The devices, or why there are none."""
    try:
        return [_examine(device, races) for device in list_devices()], None
    except DeviceError as error:
        return [], str(error)


def _examine(device: Identity, races: bool) -> Finding:
    try:
        profile = probe(device)
        speedup = measure_speedup(profile, afresh=True) if races and device.kind == "gpu" else None
    except DeviceError as error:
        return Finding(device.name, device.kind, device.driver, problem=str(error))
    return Finding(device.name, device.kind, device.driver, profile.sharing, speedup)
