"""Loads pyopencl, and names the devices that it finds."""

import ctypes
import functools
import os
from dataclasses import dataclass
from typing import Any

from snugfit.errors import SnugfitError

_PLATFORM_NOT_FOUND = -1001

# pyopencl's own cache is one more file that could be damaged. PoCL would otherwise hide every
# integer division by zero in the process.
_SETTINGS = {"PYOPENCL_NO_CACHE": "1", "POCL_SIGFPE_HANDLER": "0"}


class DeviceError(SnugfitError):
    """A device cannot be used. The text says why, as a clause. Training goes on without it."""


@dataclass(frozen=True)
class Identity:
    """A device, as any process with the same drivers finds it."""

    index: int
    name: str
    kind: str  # gpu, accelerator or cpu
    driver: str


@functools.cache
def _load() -> tuple[Any, list[Any], int]:
    unset = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        import pyopencl

        return pyopencl, _find_devices(pyopencl), os.getpid()
    except ImportError as error:
        raise DeviceError(
            f"pyopencl cannot be imported ({error}): install snugfit with its `opencl` extra"
        ) from error
    finally:
        for name in unset:
            del os.environ[name]


def _find_devices(cl: Any) -> list[Any]:
    try:
        return [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        if error.code == _PLATFORM_NOT_FOUND:
            return []
        raise DeviceError(f"the driver cannot list its devices ({error})") from error


def is_loaded() -> bool:
    return bool(_load.cache_info().currsize)


def opencl() -> Any:
    """The pyopencl module."""
    cl, _, process = _load()
    if process != os.getpid():
        raise DeviceError("OpenCL was started before this process was forked")
    return cl


def identities() -> list[Identity]:
    cl, devices, _ = _load()

    def kind(device: Any) -> str:
        if device.type & cl.device_type.GPU:
            return "gpu"
        return "cpu" if device.type & cl.device_type.CPU else "accelerator"

    return [
        Identity(index, d.name.strip(), kind(d), f"{d.platform.name} {d.driver_version}".strip())
        for index, d in enumerate(devices)
    ]


def device_of(identity: Identity) -> Any:
    if identity not in identities():
        raise DeviceError("it is no longer there")
    return _load()[1][identity.index]


def extension_function(device: Any, name: str, prototype: Any) -> Any:
    """pyopencl does not offer these. The loader that does is found as pyopencl's calls find it."""
    symbol = "clGetExtensionFunctionAddressForPlatform"
    preloaded = getattr(ctypes.CDLL(None), symbol, None)
    look_up = preloaded or getattr(ctypes.CDLL(opencl()._cl.__file__), symbol)
    look_up.restype, look_up.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
    if address := look_up(device.platform.int_ptr, name.encode()):
        return prototype(address)
    raise DeviceError(f"its driver has no {name}")
