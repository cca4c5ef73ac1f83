"""The `Ground` of chains on the CPU. Page faults serve whatever is not pinned."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY
from snugfit.memory.operands import find_operands, span_bytes
from snugfit.memory.tiling.ground import Operands
from snugfit.memory.tiling.tiler import Tiler
from snugfit.torch_internals import OperatorInfo, storage_address, storage_bytes, tensor_address

_Result = TypeVar("_Result")


class CpuGround:
    device = torch.device("cpu")

    def __init__(self, core: Core, adopter: Adopter, tiler: Tiler) -> None:
        self.run, self.run_whole, self.copy = tiler.run, tiler.pinner.run, tiler.copy
        self._core, self._adopter, self._tiler = core, adopter, tiler

    def operands(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Operands | None:
        tensors, extents = find_operands(info, args, kwargs)
        self._adopter.adopt(tensor for tensor in tensors if not self.block_of(tensor))
        blocks = [self.block_of(tensor) for tensor in tensors]
        sizes = zip(blocks, extents[1::3], strict=True)
        if any(not block and size >= self._adopter.smallest_bytes for block, size in sizes):
            return None
        return Operands(tensors, extents[2::3], blocks)

    def block_of(self, tensor: torch.Tensor) -> int:
        return int(self._core.block_at(tensor_address(tensor), span_bytes(tensor)))

    def new_result(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._tiler.unbacked_allocations():
            return torch.empty(shape, dtype=dtype, device="cpu")

    def donate(self, donor: int, result: torch.Tensor) -> bool:
        core, is_done = self._core, ctypes.c_bool()
        core.donate(donor, self.block_of(result), ctypes.byref(is_done))
        return is_done.value

    def bring(self, storage: torch.UntypedStorage) -> bool:
        try:
            self._core.begin_operator([storage_address(storage), storage_bytes(storage), False], 0)
        except OUT_OF_MEMORY:
            return False
        finally:
            self._core.unpin()
        return True

    def reaching(self, held: Iterable[Any], work: Callable[[], _Result]) -> _Result:
        return work()

    def run_other(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return info.run(*args, **kwargs)

    def must_cut(self, info: OperatorInfo, args: tuple[Any, ...]) -> bool:
        return bool(self._tiler.known_need(info, args))

    def note_chain(self, inexact_name: str | None) -> None:
        self._tiler.tiled_operators += 1
        if inexact_name:
            self._tiler.give_up_exactness(inexact_name)
