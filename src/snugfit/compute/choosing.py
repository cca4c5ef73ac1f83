"""From the text of `compute` to a device."""

import re
from dataclasses import dataclass

from snugfit.compute.opencl.driver import DeviceError, Identity
from snugfit.compute.opencl.profiles import Profile
from snugfit.compute.probe import WORTHWHILE_SPEEDUP, list_devices, measure_speedup, probe
from snugfit.errors import OptionError

_KINDS = "gpu", "accelerator", "cpu"  # the best first

_COMPUTE = re.compile(
    r"(?P<mode>cpu|auto)|opencl(?::(?P<name>.*?\S))??\s*(?:@\s*(?P<percent>[-+]?[\d.]+)\s*%)?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Request:
    mode: str  # cpu, auto or opencl
    name: str = ""  # a part of the device's
    share: float | None = None  # the device's, if it is fixed
    saves_energy: bool = False


def parse_request(compute: object, optimize: object) -> Request:
    if optimize not in ("speed", "energy"):
        raise OptionError(f'optimize is {optimize!r}, but must be "speed" or "energy".')
    match = _COMPUTE.fullmatch(compute.strip()) if isinstance(compute, str) else None
    if not match:
        raise OptionError(
            f'compute is {compute!r}, but must be "cpu", "auto", "opencl" or "opencl:NAME". '
            'The last two may end in a fixed share, as in "opencl@40%".'
        )
    share = None
    if percent := match["percent"]:
        if not re.fullmatch(r"\d+(\.\d+)?", percent) or float(percent) > 100:
            raise OptionError(f"The device's share is {percent}%, but must be from 0% to 100%.")
        share = float(percent) / 100
    mode, name = (match["mode"] or "opencl").lower(), (match["name"] or "").strip()
    return Request(mode, name, share, optimize == "energy")


def choose(request: Request) -> Profile:
    """The best device that passes the probe. A `DeviceError` says why there is none."""
    devices = list_devices()
    named = [device for device in devices if request.name.casefold() in device.name.casefold()]
    if not named:
        names = ", ".join(repr(device.name) for device in devices)
        raise DeviceError(f"no device has {request.name!r} in its name. There is {names}")
    problems = []
    for kind in ("gpu",) if request.mode == "auto" else _KINDS:
        passed = []
        for device in [device for device in named if device.kind == kind]:
            try:
                passed.append(_vet(device, request))
            except DeviceError as error:
                problems.append(f"{device.name!r} failed the probe: {error}")
        if passed:
            return max(passed, key=lambda profile: profile.kernels.flops_per_second)
    raise DeviceError("; ".join(problems) or "there is no GPU")


def _vet(device: Identity, request: Request) -> Profile:
    profile = probe(device)
    must_be_faster = request.mode == "auto" and not request.saves_energy
    if must_be_faster and measure_speedup(profile) < WORTHWHILE_SPEEDUP:
        raise DeviceError("it is no faster than the CPU alone")
    return profile
