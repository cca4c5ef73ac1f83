"""The mounted file systems, and what lies under them."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"}

_MAX_LAYERS = 8


@dataclass(frozen=True)
class Mount:
    root: Path  # the folder of the file system that is mounted
    point: Path
    file_system: str
    source: str
    options: tuple[str, ...]


def read_mounts(root: Path = _ROOT) -> list[Mount]:
    mounts = []
    text = (root / "proc/self/mountinfo").read_text(errors="surrogateescape")
    for line in text.rstrip("\n").split("\n"):
        mounted, _, described = (part.split(" ") for part in line.partition(" - "))
        inner, point = (Path(_unescape(field)) for field in mounted[3:5])
        file_system, source, options = described[:3]
        mounts.append(
            Mount(inner, point, file_system, _unescape(source), tuple(options.split(",")))
        )
    return mounts


def mount_of(path: Path) -> Mount | None:
    """The mount that holds `path`. Of two on one folder, the later hides the earlier."""
    resolved = path.resolve()
    above = [mount for mount in read_mounts() if resolved.is_relative_to(mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)


def disk_under(path: Path, root: Path = _ROOT) -> Path:
    """The whole disk's folder in sysfs. Raises `OSError` if there is none."""
    number = path.stat().st_dev
    device = root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}"
    if not device.exists() and (mount := mount_of(path)):  # btrfs makes up its numbers
        device = root / "sys/class/block" / Path(mount.source).resolve().name
    device = device.resolve(strict=True)
    while under := sorted(device.glob("slaves/*")):  # encryption, LVM or RAID
        device = under[0].resolve()
    return device.parent if (device / "partition").exists() else device


def backing_folder(directory: Path) -> Path:
    """Where its writes end up, through overlays and loop devices, as far as those can be seen."""
    for _ in range(_MAX_LAYERS):
        mount = mount_of(directory)
        uppers = [o for o in (mount.options if mount else ()) if o.startswith("upperdir=")]
        below = Path(_unescape(uppers[0].partition("=")[2])) if uppers else None
        with contextlib.suppress(OSError):
            below = Path((disk_under(directory) / "loop/backing_file").read_text().strip()).parent
        if not (below and below.is_absolute() and os.path.isdir(below)):
            break
        directory = below
    return directory


def memory_under(directory: Path) -> str | None:
    """The kind of storage, if it is known to live in memory."""
    directory = backing_folder(directory)
    if (mount := mount_of(directory)) and mount.file_system in _IN_MEMORY:
        return mount.file_system
    name = Path(mount.source).name if mount and mount.source.startswith("/dev/") else ""
    with contextlib.suppress(OSError):
        name = disk_under(directory).name
    return match[1] if (match := re.fullmatch(r"(z?ram)\d+", name)) else None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
