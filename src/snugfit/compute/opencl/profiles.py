"""What the probe learns of a device, and the cache that keeps its slow parts."""

import base64
import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.compute.opencl.buffers import Route
from snugfit.compute.opencl.device import Device, Program
from snugfit.compute.opencl.driver import DeviceError, Identity
from snugfit.system.drive import cache_directory


@dataclass(frozen=True)
class Kernels:
    """The fastest for each shape of product."""

    wide: Program
    thin: Program
    flops_per_second: float

    def to_json(self) -> list[Any]:
        programs = [
            (p.variant, base64.b64encode(p.binary).decode()) for p in (self.wide, self.thin)
        ]
        return [*programs, self.flops_per_second]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Kernels":
        wide, thin = (Program(name, base64.b64decode(binary)) for name, binary in fields[:2])
        return cls(wide, thin, fields[2])


@dataclass(frozen=True)
class Profile:
    """A device that has passed the probe."""

    identity: Identity
    kernels: Kernels
    route: Route
    driver_bytes: int = 0  # of resident memory, once it has run a kernel

    @property
    def sharing(self) -> str:
        return "copied" if self.route is Route.COPY else "shared"

    def open(self) -> Device:
        return Device(self.identity, self.route, self.kernels.wide, self.kernels.thin)


class CacheEntry:
    """A JSON value after its checksum, in a file named for all that the value depends on."""

    def __init__(self, *key: object) -> None:
        self._path: Path = cache_directory() / "opencl" / _digest(repr(key).encode()).decode()[:32]

    def read(self) -> Any:
        """None if there is none. A damaged one is removed, and is an error this once."""
        try:
            checksum, _, text = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum == _digest(text):
            return json.loads(text)
        mended = "The next run builds it again" if self.remove() else "Remove it"
        raise DeviceError(f"its cache {self._path} is damaged. {mended}")

    def write(self, value: Any) -> None:
        """A cache that cannot be written costs only time."""
        text = json.dumps(value).encode()
        partial = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(_digest(text) + b"\n" + text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    def remove(self) -> bool:
        with contextlib.suppress(OSError):
            self._path.unlink()
            return True
        return False


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
