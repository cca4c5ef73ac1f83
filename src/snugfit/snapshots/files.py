"""The files of a store: one for each save, holding its new chunks, its manifest and a trailer."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from snugfit.errors import SnapshotError
from snugfit.snapshots import manifest as manifests
from snugfit.snapshots import trailer
from snugfit.snapshots.records import DamagedError, Manifest
from snugfit.snapshots.stored import StoredFile, reading

_Result = TypeVar("_Result")

_NAME = re.compile(r"(\d{1,18})-step-(\d{1,19})\.(snapshot|pinned|reference)", re.ASCII)
COPY_NAME = re.compile(r"[0-9a-f]{64}\.base")


LOCK_NAME = "lock"


class Entry(NamedTuple):
    """A file's name. Entries sort in the order in which they were saved."""

    serial: int
    step: int
    role: str  # "snapshot", "pinned", or "reference" once it stays only for its chunks

    @property
    def name(self) -> str:
        return f"{self.serial:06}-step-{self.step}.{self.role}"


def require_linux() -> None:
    if sys.platform != "linux":
        raise SnapshotError(f"snugfit's snapshots need Linux, and this is {sys.platform}.")


def parse_name(name: str) -> Entry | None:
    match = _NAME.fullmatch(name)
    entry = match and Entry(int(match[1]), int(match[2]), match[3])
    return entry if entry and entry.name == name else None


def list_entries(directory: Path) -> list[Entry]:
    """Empty only if nothing has been saved here."""
    require_linux()
    try:
        names = os.listdir(directory)
    except OSError as error:
        # A link to a drive that is not mounted is no empty store.
        dangling = any(p.is_symlink() and not p.exists() for p in (directory, *directory.parents))
        if isinstance(error, FileNotFoundError) and not dangling:
            return []
        raise SnapshotError(
            f"The snapshot folder {directory} cannot be read: {error.strerror}."
        ) from error
    return sorted(filter(None, map(parse_name, names)))


def by_serial(entries: list[Entry]) -> dict[int, Entry]:
    return {entry.serial: entry for entry in entries}


def copy_name(sha256: str) -> str:
    """Of the store's copy of a base."""
    return f"{sha256}.base"


def list_copies(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.base") if COPY_NAME.fullmatch(path.name))


def disk_bytes(directory: Path) -> int:
    total = 0
    for path in directory.glob("*"):
        with contextlib.suppress(OSError):  # a writer has just removed it
            total += path.stat().st_size
    return total


def snapshots_among(entries: list[Entry]) -> list[Entry]:
    """Oldest first. Of two saves of one step, only the later counts."""
    return sorted({entry.step: entry for entry in entries if entry.role != "reference"}.values())


def ending(manifest: Manifest) -> bytes:
    """What follows a file's chunks."""
    data = manifests.dump(manifest)
    return data + trailer.make(data)


def read_manifest(directory: Path, entry: Entry) -> tuple[Manifest, int]:
    """Returns the file's size too."""
    with reading(entry.name):
        file = StoredFile(directory / entry.name)
    with file:
        return manifest_in(file, entry), file.status.st_size


def manifest_in(file: StoredFile, entry: Entry) -> Manifest:
    with reading(entry.name):
        if (end := file.content_bytes - trailer.SIZE_BYTES) < 0:
            raise DamagedError("it is cut off")
        found = file.read_bytes(end, trailer.SIZE_BYTES)
        manifest_bytes, version, magic = trailer.FIELDS.unpack_from(found)
        if magic != trailer.MAGIC or manifest_bytes > min(end, manifests.MAX_TEXT_BYTES):
            raise DamagedError("its end is cut off or overwritten")
        data = file.read_bytes(end - manifest_bytes, manifest_bytes)
        if trailer.make(data, version) != found:
            raise DamagedError("its manifest fails its checksum")
        if not 1 <= version <= trailer.VERSION:
            raise SnapshotError(
                f"{file.path} has format version {version}, and this snugfit reads up to "
                f"version {trailer.VERSION}. Upgrade snugfit."
            )
        if version > 1 and not file.has_parity:
            raise DamagedError("its length has changed")
        manifest = manifests.parse(data)
        if (manifest.serial, manifest.step) != entry[:2]:
            raise DamagedError(f"it holds save {manifest.serial} of step {manifest.step}")
        # Bytes cut from the middle leave the end whole.
        if sum(chunk.stored_bytes for chunk in manifest.own_chunks()) + manifest_bytes != end:
            raise DamagedError("its length has changed")
    return manifest


def with_listing(directory: Path, use: Callable[[list[Entry]], _Result]) -> _Result:
    """Calls `use` with the store's entries, and again if it fails because a writer changed them."""
    entries = list_entries(directory)
    while True:
        try:
            return use(entries)
        except SnapshotError:
            if entries == (entries := list_entries(directory)):
                raise


def require_unchanged(directory: Path, entries: list[Entry]) -> None:
    """Starts `with_listing` over if what looks like damage may be a writer's doing."""
    if list_entries(directory) != entries:
        raise SnapshotError(f"{directory} changed while it was being read.")
