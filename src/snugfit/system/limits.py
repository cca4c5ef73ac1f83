"""How much memory this process has, uses and may use."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snugfit.system import torchrun
from snugfit.system.mounts import read_mounts
from snugfit.units import KIB

_ROOT = Path("/")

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


def automatic_budget_bytes() -> int:
    """What this process holds, and most of what it could take. Others need the rest.

    The ranks that `torchrun` has started on this machine share that equally.
    """
    return resident_bytes() + read_limits().available_bytes * 4 // 5 // torchrun.local_count()


def resident_bytes() -> int:
    return read_fields(Path("/proc/self/status"))["VmRSS"] * KIB


def peak_bytes() -> int:
    """The most that this process has ever had resident."""
    return read_fields(Path("/proc/self/status"))["VmHWM"] * KIB


def children_bytes(process: str = "self") -> int:
    """The memory of a process's descendants, with shared pages divided among their users."""
    total_bytes = 0
    with contextlib.suppress(OSError):  # the process has just ended
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # a thread or a child has
                for child in listing.read_text().split():
                    fields = read_fields(Path(f"/proc/{child}/smaps_rollup"))
                    total_bytes += fields.get("Pss", 0) * KIB + children_bytes(child)
    return total_bytes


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
