"""Vouches for devices. No driver is loaded into this process until one has passed."""

import dataclasses
from typing import Any

from snugfit.compute.isolation import call_isolated
from snugfit.compute.opencl.buffers import Route
from snugfit.compute.opencl.driver import DeviceError, Identity, identities
from snugfit.compute.opencl.profiles import CacheEntry, Kernels, Profile
from snugfit.compute.opencl.variants import VARIANTS
from snugfit.system.limits import resident_bytes

# `auto` uses a GPU that makes a large product this much faster.
WORTHWHILE_SPEEDUP = 1.05

# For compiling every kernel, or importing torch, on a small board.
_LONG_SECONDS = 600


def list_devices() -> list[Identity]:
    if devices := [Identity(*fields) for fields in call_isolated(_list)]:
        return devices
    raise DeviceError("no OpenCL driver with a device is installed")


def probe(identity: Identity) -> Profile:
    """Compiling and tuning are cached. The checks are made afresh, on the cached programs."""
    fields = dataclasses.astuple(identity)
    entry = CacheEntry(fields[1:], [variant.source for variant in VARIANTS.values()])
    cached = entry.read()
    kernels = cached or call_isolated(_tune, fields, timeout_seconds=_LONG_SECONDS)
    try:
        route, driver_bytes = call_isolated(_check, fields, kernels)
    except DeviceError:
        entry.remove()  # a driver can change under the same name
        raise
    if not cached:
        entry.write(kernels)
    return Profile(identity, Kernels.from_json(kernels), Route(route), driver_bytes)


def measure_speedup(profile: Profile, *, afresh: bool = False) -> float:
    """Of a large product that the device shares, against the CPU alone with its present threads."""
    import torch

    threads = torch.get_num_threads()
    entry = CacheEntry(
        profile.identity, profile.kernels, profile.route, threads, str(torch.__version__)
    )
    if afresh or (speedup := entry.read()) is None:
        described = dataclasses.astuple(profile.identity), profile.kernels.to_json(), profile.route
        speedup = call_isolated(_race, *described, threads, timeout_seconds=_LONG_SECONDS)
        entry.write(speedup)
    return float(speedup)


# These run in the probe's processes.


def _list() -> list[tuple[Any, ...]]:
    return [dataclasses.astuple(identity) for identity in identities()]


def _tune(fields: list[Any]) -> list[Any]:
    from snugfit.compute.opencl.checks import tune

    return tune(Identity(*fields)).to_json()


def _check(fields: list[Any], kernels: list[Any]) -> tuple[Route, int]:
    from snugfit.compute.opencl.checks import find_route

    before_bytes = resident_bytes()
    device = Profile(Identity(*fields), Kernels.from_json(kernels), Route.COPY).open()
    return find_route(device), resident_bytes() - before_bytes


def _race(fields: list[Any], kernels: list[Any], route: str, threads: int) -> float:
    import torch

    from snugfit.compute.trials import large_product_speedup

    torch.set_num_threads(threads)
    profile = Profile(Identity(*fields), Kernels.from_json(kernels), Route(route))
    return large_product_speedup(profile.open())
