"""How much memory this process has, uses and may use."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snugfit.system import torchrun
from snugfit.system.mounts import read_mounts
from snugfit.units import KIB, MIB

_ROOT = Path("/")

# Of the memory that it could take, "auto" takes the first share. It takes the second while tasks
# wait for memory for more than the third share of the time, and under the fourth is available.
_AUTOMATIC_SHARE, _PRESSED_SHARE, _MAX_STALL_SHARE, _SHORT_SHARE = 0.8, 0.6, 0.1, 0.25

# Available memory is the kernel's estimate, which wavers by up to about this share.
_NOISE_SHARE = 1 / 32

_GROWTH_BYTES = 4 * MIB

# The limit files, the usage file, and the prefix of hierarchical keys in `memory.stat`.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class MemoryLimits:
    machine_bytes: int
    container_bytes: int | None
    available_bytes: int  # how much more can be used without swapping or being killed

    @property
    def total_bytes(self) -> int:
        return self.container_bytes or self.machine_bytes


def read_limits(root: Path = _ROOT) -> MemoryLimits:
    fields = read_fields(root / "proc/meminfo")
    machine_bytes, available_bytes = fields["MemTotal"] * KIB, fields["MemAvailable"] * KIB
    limits = [pair for pair in _cgroup_limits(root) if pair[0] < machine_bytes]
    return MemoryLimits(
        machine_bytes=machine_bytes,
        container_bytes=min((limit for limit, _ in limits), default=None),
        available_bytes=max(0, min([available_bytes, *(limit - used for limit, used in limits)])),
    )


class AutomaticBudget:
    """What this process holds now, and most of what it could take. Others need the rest.

    The ranks that `torchrun` has started on this machine share that equally.
    """

    def __init__(self, root: Path = _ROOT) -> None:
        self._root = root
        self._base_bytes, self._taken_at_start = resident_bytes(), _taken_bytes()
        self._stalled, self._grown_bytes = self._read_stalls(), 0
        self.total_bytes = self._budget_bytes(read_limits(root), 0, _AUTOMATIC_SHARE)

    def yielded_bytes(self, children_bytes: int) -> int:
        """How much smaller it would be, for what other programs have taken since it was made."""
        grown_bytes = _taken_bytes() + children_bytes - self._taken_at_start
        memory = read_limits(self._root)
        # The stalls are the whole machine's, so with much available they are another container's.
        is_short = memory.available_bytes < _SHORT_SHARE * memory.total_bytes
        share = _PRESSED_SHARE if self._is_pressed(grown_bytes) and is_short else _AUTOMATIC_SHARE
        size_bytes = self.total_bytes - self._budget_bytes(memory, grown_bytes, share)
        return size_bytes if size_bytes > _NOISE_SHARE * self.total_bytes else 0

    def _is_pressed(self, grown_bytes: int) -> bool:
        """Since the last call. A growing job makes stalls too, as pages are found for it."""
        (then, before), (now, after) = self._stalled, (stalled := self._read_stalls())
        is_growing = grown_bytes > self._grown_bytes + _GROWTH_BYTES
        self._stalled, self._grown_bytes = stalled, grown_bytes
        return not is_growing and after - before > _MAX_STALL_SHARE * (now - then)

    def _budget_bytes(self, memory: MemoryLimits, grown_bytes: int, share: float) -> int:
        available_bytes = memory.available_bytes / torchrun.local_count()
        return self._base_bytes + int(share * max(grown_bytes + available_bytes, 0))

    def _read_stalls(self) -> tuple[float, float]:
        """The time, and for how many seconds some task on the machine has waited for memory."""
        try:
            line = (self._root / "proc/pressure/memory").read_text().partition("\n")[0]
        except OSError:  # the kernel keeps no such accounts
            return time.monotonic(), 0
        return time.monotonic(), int(line.rpartition("total=")[2]) / 1e6


def _taken_bytes() -> int:
    """From the available memory, which counts the mapped pages of files as free."""
    fields = read_fields(Path("/proc/self/status"))
    return (fields["RssAnon"] + fields["RssShmem"]) * KIB


def resident_bytes() -> int:
    return read_fields(Path("/proc/self/status"))["VmRSS"] * KIB


def peak_bytes() -> int:
    """The most that this process has ever had resident."""
    return read_fields(Path("/proc/self/status"))["VmHWM"] * KIB


def max_mappings() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65530  # the kernel's default


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable use of each control group that this process is under."""
    for kind, folder in _cgroup_folders(root):
        limit_names, usage_name, prefix = _CGROUP_FILES[kind]
        for name in limit_names:
            with contextlib.suppress(OSError, ValueError):  # no controller here, or "max"
                limit_bytes = int((folder / name).read_text())
                stat = read_fields(folder / "memory.stat")
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield limit_bytes, int((folder / usage_name).read_text()) - cached


def _cgroup_folders(root: Path) -> Iterator[tuple[str, Path]]:
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    groups = {}
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in read_mounts(root):
        group = groups.get(mount.file_system)
        if group is None or (mount.file_system == "cgroup" and "memory" not in mount.options):
            continue
        inside = group.relative_to(mount.root) if group.is_relative_to(mount.root) else Path()
        for level in (inside, *inside.parents):
            yield mount.file_system, root / mount.point.relative_to("/") / level


def read_fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
