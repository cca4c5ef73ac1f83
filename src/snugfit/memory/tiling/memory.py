"""The memory that tiles work in: unbacked results, and copies that pin a little at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snugfit.memory.budget import AllocatorError
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.cpu.pinning import Pinner
from snugfit.memory.operands import span_bytes
from snugfit.torch_internals import OperatorInfo, operator_named, tensor_address
from snugfit.units import FRAME_BYTES, KIB, MIB

# If an operator runs out of memory although it needs less than this, smaller tiles will not help.
SMALLEST_TILE_BYTES = 8 * MIB

# A drive reads this much in one request about as fast as it does whole frames.
_RUN_BYTES = 128 * KIB


class TileMemory:
    def __init__(self, core: Core, pinner: Pinner, limit_bytes: int) -> None:
        self._core, self._pinner, self.limit_bytes = core, pinner, limit_bytes

    def room_bytes(self) -> int:
        """What the budget leaves for tensors."""
        return int(self.limit_bytes - self._core.counters().fixed_bytes)

    def out_of_memory(self, needed_bytes: int) -> CoreOutOfMemory:
        return CoreOutOfMemory(0, self.limit_bytes - self.room_bytes() + needed_bytes)

    def check_arguments(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Runs the whole operator up to its first allocation, so that it raises its own errors."""
        try:
            self._core.fail_next_allocation(True)
            with contextlib.suppress(AllocatorError):
                info.run(*args, **kwargs)
        finally:
            self._core.fail_next_allocation(False)

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        """Copies between tensors of one shape, in pieces that each span only a few frames."""
        spans = span_bytes(to) + span_bytes(source)
        if spans <= 2 * FRAME_BYTES or spans <= min(3 * to.nbytes, SMALLEST_TILE_BYTES):
            self._pinner.run(operator_named("aten::copy_"), (to, source), {})
            return
        dim = max(
            range(to.dim()), key=lambda d: (to.shape[d] - 1) * (to.stride(d) + source.stride(d))
        )
        for halves in zip(to.chunk(2, dim), source.chunk(2, dim), strict=True):
            self.copy(*halves)

    def gather(self, to: torch.Tensor, view: torch.Tensor) -> None:
        """Copies a view with gaps. Long runs are read from swap without making them resident."""
        # The source is evicted first, because evicting a result that is half written costs twice.
        self._core.demote(tensor_address(view), span_bytes(view))
        if not to.is_contiguous() or not view[0].is_contiguous() or view[0].nbytes < _RUN_BYTES:
            self.copy(to, view)
            return
        for target, run in zip(to, view, strict=True):
            self._core.read_through(tensor_address(target), tensor_address(run), run.nbytes)

    def unbacked(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        """The same as `empty_in_order`, but it takes no room until it is written."""
        with self.unbacked_allocations():
            return empty_in_order(shape, like)

    def unbacked_storage(self, size_bytes: int) -> torch.UntypedStorage:
        with self.unbacked_allocations():
            return torch.UntypedStorage(size_bytes, device="cpu")

    @contextlib.contextmanager
    def unbacked_allocations(self) -> Iterator[None]:
        try:
            self._core.allocate_unbacked(True)
            yield
        finally:
            self._core.allocate_unbacked(False)

    def release_zero_pages(self, tile: torch.Tensor) -> None:
        """Leaves out the last frame, which the next tile may share."""
        self._core.release_zero_pages(tensor_address(tile), span_bytes(tile) - FRAME_BYTES)


def empty_in_order(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """A dense tensor whose dimensions are ordered in memory as in `like`, if that has as many."""
    dims = list(range(len(shape)))
    if like.dim() == len(shape) and all(like.stride()):
        # A dimension of length 1 lies inside another that has its stride.
        dims.sort(key=lambda dim: (-like.stride()[dim], like.shape[dim] == 1))
    return torch.empty_permuted(shape, dims, dtype=like.dtype, device="cpu")
