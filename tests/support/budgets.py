"""Runtimes with little room, and ways to see and force swapping."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import warnings
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use; here it is imported once, before any fork

import snugfit
from snugfit.memory.manager import Tuning
from snugfit.system.limits import resident_bytes
from snugfit.torch_internals import interceptor
from snugfit.units import MIB

warnings.filterwarnings("ignore", "Swapping writes")


def kernel_peak_bytes():
    """`VmHWM`, read without the code under test."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def warm_up():
    """Brings in the code of common operators, so that room is room for tensors."""
    interceptor()
    weight = torch.nn.Parameter(torch.randn(256, 256))
    (weight @ weight).relu().sum().backward()
    torch.optim.AdamW([weight]).step()
    torch.equal(torch.arange(2**16) + 1, torch.full((2**16,), 1))


def runtime_with_room(room_mib, swap_dir=None, write_limit="unlimited", **tuning):
    warm_up()
    runtime = snugfit.Runtime(
        resident_bytes() + room_mib * MIB, swap_dir=swap_dir, write_limit=write_limit
    )
    runtime._tuning = Tuning(**{"cools": False} | tuning)
    return runtime


@contextlib.contextmanager
def tight(room_mib=96, swap_dir=None, **tuning):
    """A runtime whose block must swap, and must stay within its budget."""
    with runtime_with_room(room_mib, swap_dir, **tuning) as runtime:
        yield runtime
    assert runtime.stats().swap_written_bytes > 0
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes


def crowd_out(runtime):
    """Fills the budget with new tensors, which pushes every older one out.

    The room can grow meanwhile: without the allocator, a new tensor may reuse resident free heap.
    """
    budget_bytes, crowd = runtime.stats().budget_bytes, []
    while (len(crowd) - 1) * 4 * MIB <= budget_bytes - runtime._manager.counters().fixed_bytes:
        crowd.append(torch.ones(MIB))
    return len(crowd)


def mapping_of(tensor):
    """The line of `/proc/self/maps` for the middle of a tensor's storage."""
    storage = tensor.untyped_storage()
    address = storage.data_ptr() + storage.nbytes() // 2
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return line
    raise LookupError(address)


def is_swapped(tensor):
    return mapping_of(tensor).endswith("(deleted)") and "/dev/shm" not in mapping_of(tensor)


def swap_out(runtime, *tensors):
    crowd_out(runtime)
    assert all(is_swapped(tensor) for tensor in tensors)


def swap_file(directory):
    """A path to the unnamed file that this process has open in a folder."""
    [link] = [fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve().parent == directory]
    return link


def cached_bytes(directory):
    """How much of the swap file is in the page cache."""
    with (
        open(swap_file(directory), "rb") as file,
        mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as view,
    ):
        flags = ctypes.create_string_buffer(len(view) // mmap.PAGESIZE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(view)), flags) == 0
    return sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE


def pattern(mib=8, seed=0):
    """Floats that differ everywhere, and can be made again to compare."""
    return torch.rand(mib * MIB // 4, generator=torch.Generator().manual_seed(seed))


def digest(*tensors):
    """Of the exact bits."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
        if flat.numel():
            hashed.update(
                torch.empty(flat.shape, dtype=flat.dtype, device="cpu")
                .copy_(flat)
                .view(torch.uint8)
                .numpy()
            )
    return hashed.hexdigest()


def is_dropped(address):
    """Whether this address has no bytes behind it. Asking does not bring them back."""
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"):  # qemu leaves some ranges out of /proc/self/maps
        return ctypes.CDLL(None).write(writer, ctypes.c_void_p(address), ctypes.c_size_t(1)) < 0


def kernel_written_bytes():
    """All that this process has sent to any drive, read without the code under test."""
    return int(Path("/proc/self/io").read_text().split("\nwrite_bytes:")[1].split()[0])
