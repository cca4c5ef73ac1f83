"""The mounted file systems."""

import re
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")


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


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
