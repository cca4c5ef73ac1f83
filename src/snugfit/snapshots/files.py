"""The files of a store: one for each save, holding its new chunks, its manifest and a trailer."""

import contextlib
import errno
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from snugfit.errors import SnapshotError
from snugfit.snapshots import manifest as manifests
from snugfit.snapshots.records import DamagedError, Manifest

VERSION = 1

_Result = TypeVar("_Result")

_MAGIC = b"snugsnap"
_FIELDS = struct.Struct("<QQ8s")  # the manifest's length, the version and the magic
_TRAILER_BYTES = _FIELDS.size + 8  # and a checksum of the manifest and those fields

# Going back to an older snapshot for one of these would throw good work away.
_NO_FAULT_OF_THE_FILE = {errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM}

_NAME = re.compile(r"(\d{1,18})-step-(\d{1,19})\.(snapshot|pinned|reference)", re.ASCII)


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
    data += _FIELDS.pack(len(data), VERSION, _MAGIC)
    return data + xxhash.xxh3_64_digest(data)


def read_manifest(directory: Path, entry: Entry) -> tuple[Manifest, int]:
    """Returns the file's size too."""
    with reading(entry.name), open(directory / entry.name, "rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        file.seek(max(file_bytes - _TRAILER_BYTES, 0))
        trailer = file.read().rjust(_TRAILER_BYTES, b"\0")
        manifest_bytes, version, magic = _FIELDS.unpack_from(trailer)
        most_bytes = min(file_bytes - _TRAILER_BYTES, manifests.MOST_TEXT_BYTES)
        if magic != _MAGIC or manifest_bytes > most_bytes:
            raise DamagedError("its end is cut off or overwritten")
        file.seek(file_bytes - _TRAILER_BYTES - manifest_bytes)
        data = file.read(manifest_bytes)
        if xxhash.xxh3_64_digest(data + trailer[: _FIELDS.size]) != trailer[_FIELDS.size :]:
            raise DamagedError("its manifest fails its checksum")
        if version != VERSION:
            raise SnapshotError(
                f"{directory / entry.name} has format version {version}, and this snugfit reads "
                f"version {VERSION}. Upgrade snugfit."
            )
        manifest = manifests.parse(data)
        if (manifest.serial, manifest.step) != entry[:2]:
            raise DamagedError(f"it holds save {manifest.serial} of step {manifest.step}")
        # Bytes cut from the middle leave the end whole.
        chunk_bytes = sum(chunk.stored_bytes for chunk in manifest.own_chunks())
        if chunk_bytes + manifest_bytes + _TRAILER_BYTES != file_bytes:
            raise DamagedError("its length has changed")
    return manifest, file_bytes


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the file in whatever goes wrong with it."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{name}: {error}") from None
    except OSError as error:
        if error.errno in _NO_FAULT_OF_THE_FILE:
            raise SnapshotError(f"{name} cannot be read: {error.strerror}.") from error
        raise DamagedError(f"{name}: {error.strerror}") from error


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
