"""How much writing a drive is assumed to bear, from its kind and size. No drive reports that."""

import contextlib
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from snugfit.system.mounts import backing_folder, disk_under, mount_of
from snugfit.units import DAYS_PER_YEAR

AIMED_YEARS = 5

_SECTOR_BYTES = 512  # sysfs counts in these, whatever the drive's own

# How many times a drive of each kind can be filled. Consumer SSDs are rated for about 600, and
# those with four bits a cell for about 300. Cards and sticks are seldom rated, and fare far worse.
_FILLS = {
    "SD card": 100,
    "USB flash drive": 100,
    "eMMC": 300,
    "SSD": 300,
    "virtual drive": 300,
    "drive of unknown kind": 300,
}

# A hard disk is rated by the year instead, about this much on a desktop, for five years.
_HARD_DISK_BYTES = 5 * 55 * 10**12

# What tells a disk from others of its model, in its sysfs folder. A name such as sda can change.
_SERIALS = ("wwid", "device/wwid", "device/cid", "serial", "device/serial")

# A file system with no size of its own, as some network and FUSE ones are, is taken for this.
_UNKNOWN_SIZE_BYTES = 32 * 10**9


@dataclass(frozen=True)
class Endurance:
    kind: str
    size_bytes: int

    @property
    def total_bytes(self) -> int:
        return _HARD_DISK_BYTES if self.kind == "hard disk" else _FILLS[self.kind] * self.size_bytes

    @property
    def sustainable_bytes_per_day(self) -> float:
        return self.total_bytes / (AIMED_YEARS * DAYS_PER_YEAR)

    def life_days(self, bytes_per_day: float) -> float:
        return self.total_bytes / bytes_per_day if bytes_per_day else float("inf")

    def __str__(self) -> str:
        return (
            f"a {self.size_bytes / 1e9:.0f} GB {self.kind}, "
            f"assumed to bear {self.total_bytes / 1e12:.3g} TB of writes"
        )


@dataclass(frozen=True)
class Drive:
    key: str  # the same for all its partitions, and after a restart
    endurance: Endurance


def drive_of(directory: Path, root: Path = Path("/")) -> Drive:
    directory = backing_folder(directory)
    with contextlib.suppress(OSError, ValueError):
        disk = disk_under(directory, root)
        size_bytes = int(_read(disk / "size")) * _SECTOR_BYTES
        return Drive(_key(_serial(disk) or disk.name), Endurance(_kind(disk), size_bytes))
    mount = mount_of(directory)
    size_bytes = shutil.disk_usage(directory).total or _UNKNOWN_SIZE_BYTES
    name = f"{mount.file_system} {mount.source}" if mount else ""
    return Drive(_key(name), Endurance("drive of unknown kind", size_bytes))


def endurance_of(directory: Path, root: Path = Path("/")) -> Endurance:
    return drive_of(directory, root).endurance


def _key(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


def _serial(disk: Path) -> str:
    for name in _SERIALS:
        with contextlib.suppress(OSError, ValueError):
            if serial := _read(disk / name):
                return serial
    return ""


def _kind(disk: Path) -> str:
    if disk.name.startswith("mmcblk"):
        return "eMMC" if _read(disk / "device/type") == "MMC" else "SD card"
    if disk.name.startswith(("vd", "xvd")):  # they claim to rotate, whatever is under them
        return "virtual drive"
    if not disk.name.startswith(("sd", "nvme")):
        return "drive of unknown kind"
    if any(part.startswith("usb") for part in disk.parts):  # so do most bridges
        return "USB flash drive" if _read(disk / "removable") == "1" else "drive of unknown kind"
    return "hard disk" if _read(disk / "queue/rotational") == "1" else "SSD"


def _read(path: Path) -> str:
    return path.read_text().strip()
