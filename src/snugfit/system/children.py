"""What this process's descendants, such as loader workers, add to the memory that it holds."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.system.limits import read_fields
from snugfit.units import KIB

_SHARED_FOLDER = Path("/dev/shm")


class JobMemory(NamedTuple):
    own_bytes: int  # resident in this process
    children_bytes: int  # that the job holds besides


def descendants() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # it reaps none
    except ChildProcessError:
        return set()
    return set(filter(_is_alive, _descendants_of("self")))


def measure_job(children: Collection[int], max_file_bytes: int = 0) -> JobMemory | None:
    """A page that several processes share counts once. None if one of them has ended meanwhile.

    Its share of each page would then have been counted again, for those that were read after it.
    The children's mapped files count only up to `max_file_bytes`. Libraries are in this process's
    count, unless it has dropped them, and a mapped data set is cache, which the kernel takes back.
    """
    try:
        theirs = [read_fields(Path(f"/proc/{child}/smaps_rollup")) for child in children]
    except PermissionError:  # a program that runs as another user
        return measure_job([child for child in children if _is_readable(child)], max_file_bytes)
    except OSError:
        return None
    own = read_fields(Path("/proc/self/smaps_rollup"))
    if not all(map(_is_alive, children)):
        return None

    def total_bytes(name: str) -> int:
        return KIB * sum(fields[name] for fields in theirs)

    # This process's resident memory has the whole of each page that it shares with them. If it is
    # itself a fork, it shares some with others, and their private pages are the better measure.
    inherited_bytes = KIB * (own["Anonymous"] - own["Pss_Anon"])
    private_bytes = max(total_bytes("Private_Dirty") - total_bytes("Pss_Shmem"), 0)
    share_bytes = total_bytes("Pss_Anon")  # a file's pages can be private and dirty too
    anonymous_bytes = max(share_bytes - inherited_bytes, min(private_bytes, share_bytes))
    mapped_bytes = KIB * own["Pss_Shmem"] + total_bytes("Pss_Shmem")
    shared_bytes = max(mapped_bytes, _shared_files_bytes([os.getpid(), *children]))
    shared_bytes -= KIB * read_fields(Path("/proc/self/status"))["RssShmem"]
    file_bytes = min(total_bytes("Pss_File"), max_file_bytes)
    return JobMemory(KIB * own["Rss"], anonymous_bytes + max(shared_bytes, 0) + file_bytes)


def _descendants_of(process: int | str) -> Iterator[int]:
    with contextlib.suppress(OSError):  # the process has just ended
        for thread in Path(f"/proc/{process}/task").iterdir():
            with contextlib.suppress(OSError):  # a thread has
                children = list(map(int, (thread / "children").read_text().split()))
                if children and _may_be_in_vfork(thread):
                    children.pop()
                for child in children:
                    yield child
                    yield from _descendants_of(child)


def _may_be_in_vfork(thread: Path) -> bool:
    """Its newest child then has its very address space, until that starts a program."""
    return (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"D"


def _is_alive(process: int) -> bool:
    """A process loses its address space as it begins to exit."""
    try:
        return not Path(f"/proc/{process}/statm").read_text().startswith("0 ")
    except OSError:
        return False


def _is_readable(process: int) -> bool:
    try:
        Path(f"/proc/{process}/smaps_rollup").read_bytes()
    except OSError:
        return False
    return True


def _shared_files_bytes(processes: Collection[int]) -> int:
    """A batch on its way from a worker is a file in memory, which nobody may have mapped."""
    sizes = {}
    for process in processes:
        for path in _shared_files(process):
            with contextlib.suppress(OSError):  # it has just been closed
                if stat.S_ISREG((status := path.stat()).st_mode):
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _shared_files(process: int) -> Iterator[Path]:
    """Those that only descriptors keep, and those of torch's sharing strategy "file_system"."""
    yield from _SHARED_FOLDER.glob(f"torch_{process}_*")
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                name = os.readlink(link)
                if name.startswith((f"{_SHARED_FOLDER}/", "/memfd:")) and name.endswith(
                    "(deleted)"
                ):
                    yield link
