"""Every call to CUDA: streams, events and the allocator's accounts. Tests put a stand-in here."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from snugfit.errors import OptionError, SnugfitError
from snugfit.system.patching import wrapped
from snugfit.torch_internals import (
    CUDA_STARTER,
    current_raw_stream,
    expands_segments,
    release_pinned_memory,
    require,
)
from snugfit.units import GIB, KIB, MIB

# On Tegra, the allocator's error can be an assertion about NVML, which it asks for the details.
_OUT_OF_MEMORY = re.compile("out of memory|_ALLOC_FAILED|NVML_SUCCESS == ")
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}

# An expandable segment grows by pages of 20 MiB, though the cap is asked only for the request.
_PAGE_EXCESS_BYTES = 18 * MIB

_UNCHANGED = contextlib.nullcontext()


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any, /) -> float: ...  # in milliseconds


class Stream(Protocol):
    def wait_event(self, event: Any, /) -> None: ...


class Usage(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int  # by the allocator, which keeps freed memory for reuse
    peak_reserved_bytes: int
    handed_out_bytes: int  # in all, so far
    failures: int  # of allocations, whether or not anyone saw the error


class Span(NamedTuple):
    address: int
    size_bytes: int
    is_used: bool


Segment = Sequence[Span]  # one reservation, from end to end


class Gpu:
    """The current CUDA device. `compute` is the stream that was current when it was opened.

    torch gives freed memory to the next allocation on the same stream at once. All memory that
    moves here is the compute stream's, so that stream must wait for a copy before either end of it
    is freed.
    """

    def __init__(self) -> None:
        if problem := cuda_problem():
            raise OptionError(f"gpu_memory needs a CUDA GPU, and {problem}.")
        require("CUDA")
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise OptionError(f"gpu_memory needs torch's own CUDA allocator, not {allocator}.")
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.total_bytes: int = properties.total_memory
        self.shares_memory = bool(properties.is_integrated)
        self.generator = torch.cuda.default_generators[self.device.index]
        self.compute: Stream = torch.cuda.current_stream(self.device)
        self._own_fraction = torch.cuda.get_per_process_memory_fraction(self.device)
        self._excess_bytes = _PAGE_EXCESS_BYTES * expands_segments()

    def start_libraries(self) -> None:
        """cuBLAS keeps a workspace for this thread and one for autograd's, from their first use.

        Later, each could land in a large free segment, which torch could then never give back.
        """
        self.release_cache()
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(8, 8, dtype=torch.float32, device=self.device, requires_grad=True)
            torch.addmm(square[0], square, square).sum().backward()

    def owns(self, storage: torch.UntypedStorage) -> bool:
        return storage.device == self.device

    def set_state(self, generator: torch.Generator, state: torch.Tensor) -> None:
        """Through an alias. The generator itself would also reseed the dropout of cuDNN's RNNs."""
        generator.graphsafe_get_state().set_state(state)

    def is_current(self, stream: Any) -> bool:
        return bool(current_raw_stream(self.device.index) == stream.cuda_stream)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.device)

    def on(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        return _UNCHANGED if self.is_current(stream) else stream

    def copy(self, stream: Stream, to: torch.Tensor, source: torch.Tensor) -> None:
        """Between the GPU and the host. It is only queued."""
        with self.on(stream):
            to.copy_(source, non_blocking=True)

    def mark(self, stream: Any, *, timed: bool = False) -> Event:
        """An event that follows all that the stream has queued."""
        event = torch.cuda.Event(enable_timing=timed)
        event.record(stream)
        return event

    def pinned(self, size_bytes: int) -> torch.Tensor:
        """torch rounds the size up to a power of two."""
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def drain(self) -> None:
        """Waits for every stream."""
        torch.cuda.synchronize(self.device)

    def release_pinned(self) -> None:
        """torch keeps a buffer until the streams that have used it are past its freeing."""
        self.drain()
        release_pinned_memory()

    def usage(self) -> Usage:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return Usage(
            allocated["current"],
            reserved["current"],
            reserved["peak"],
            allocated["allocated"],
            stats["num_ooms"],
        )

    def large_segments(self) -> list[Segment]:
        """Those that hold the tensors of over 1 MiB."""
        return [
            [Span(b["address"], b["size"], b["state"] != "inactive") for b in segment["blocks"]]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.device.index and segment["segment_type"] == "large"
        ]

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def set_cap(self, cap_bytes: int | None) -> None:
        """The allocator refuses to reserve more. None puts back what the program had set."""
        fraction = self._own_fraction
        if cap_bytes is not None:
            cap_bytes = max(cap_bytes - self._excess_bytes, 0)
            fraction = (cap_bytes + 0.5) / self.total_bytes  # torch rounds the product down
        torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0), self.device)

    def release_cache(self) -> None:
        torch.cuda.empty_cache()


def cuda_problem() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds none"


@functools.cache
def has_idle_cuda() -> bool:
    """Whether torch has loaded CUDA's libraries for nothing. It does not start CUDA to tell."""
    return bool(torch.backends.cuda.is_built()) and not torch.cuda.device_count()


def is_sharing_memory() -> bool:
    """Whether the GPU's memory is the host's. It starts CUDA."""
    return not cuda_problem() and bool(torch.cuda.get_device_properties().is_integrated)


def when_cuda_starts(callback: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls back before the first tensor is made on a GPU, and maybe again after that."""

    def start(original: Callable[[], None]) -> None:
        original()
        callback()

    is_built = torch.backends.cuda.is_built()
    return wrapped(torch.cuda, CUDA_STARTER, start) if is_built else _UNCHANGED


def is_out_of_memory(error: BaseException) -> bool:
    """On the GPU, by its allocator's word. A budget's own failure is final."""
    if isinstance(error, torch.OutOfMemoryError):
        return not isinstance(error, SnugfitError)
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def requested_bytes(error: BaseException) -> int:
    """What an out-of-memory error says was asked for, or 0."""
    match = _REQUEST.search(str(error))
    return int(float(match[1]) * _UNITS[match[2]]) if match else 0
