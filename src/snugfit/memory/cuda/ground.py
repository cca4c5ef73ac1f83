"""The `Ground` of chains on a GPU. A storage that is away has no memory, and takes no views."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from snugfit.errors import BudgetError
from snugfit.memory.backend import Taping
from snugfit.memory.cuda.launcher import Launcher
from snugfit.memory.cuda.operators import Operator, storages_of
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.tiling.ground import Operands
from snugfit.torch_internals import OperatorInfo, operator_named, storage_bytes, without_memory

if TYPE_CHECKING:
    from snugfit.memory.cuda.backend import CudaBackend

_Result = TypeVar("_Result")


class GpuGround:
    def __init__(self, backend: "CudaBackend", vtensors: VTensors, launcher: Launcher) -> None:
        self.device, self.chains = vtensors.gpu.device, 0  # that have run
        self.run = self.run_whole = backend.run
        self._backend, self._vtensors, self._launcher = backend, vtensors, launcher
        self._gpu, self._ledger = vtensors.gpu, vtensors.ledger

    def operands(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Operands | None:
        operator = Operator(self._gpu, info, args, kwargs)
        blocks = self._launcher.blocks_of(operator.storages)
        if len(blocks) != sum(map(torch.is_tensor, args)):
            return None
        sizes = zip(blocks, map(storage_bytes, operator.storages), strict=True)
        if any(not block and size >= self._ledger.smallest_bytes for block, size in sizes):
            return None
        return Operands(operator.tensors, operator.written, [b.number if b else 0 for b in blocks])

    def block_of(self, tensor: torch.Tensor) -> int:
        return self._backend.key(tensor)

    def new_result(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        result = without_memory(torch.empty(shape, dtype=dtype, device="meta"), self.device)
        self._ledger.add_absent(result.untyped_storage(), result.nbytes)
        return result

    def bring(self, storage: torch.UntypedStorage) -> bool:
        try:
            return self.reaching([storage], lambda: True)
        except BudgetError:
            return False

    def donate(self, donor: int, result: torch.Tensor) -> bool:
        blocks = self._ledger.blocks
        return self._vtensors.donate(blocks[donor], blocks[self.block_of(result)])

    def reaching(self, held: Iterable[Any], work: Callable[[], _Result]) -> _Result:
        storages = (storage for item in held for storage in storages_of(item))
        blocks = list(filter(None, map(self._ledger.find, storages)))
        return self._launcher.run("A chain of operators", blocks, work)

    def run_other(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = Operator(self._gpu, info, args, kwargs)
        return self._backend.launch_operator(operator, Taping.NO).result

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        self.run(operator_named("aten::copy_"), (to, source), {})

    def must_cut(self, info: OperatorInfo, args: tuple[Any, ...]) -> bool:
        return False

    def note_chain(self, inexact_name: str | None) -> None:
        self.chains += 1
