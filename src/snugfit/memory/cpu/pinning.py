"""Runs one operator with its operands resident."""

import threading
from typing import Any

import torch

from snugfit.memory.budget import AllocatorError
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.operands import find_operands
from snugfit.memory.workspace import WorkspaceModel
from snugfit.torch_internals import OperatorInfo

OUT_OF_MEMORY = (CoreOutOfMemory, AllocatorError)


def cause_of(error: CoreOutOfMemory | AllocatorError) -> CoreOutOfMemory:
    return error if isinstance(error, CoreOutOfMemory) else error.failure


class Pinner:
    """The core pins for one thread at a time. Operators on any other run as they are."""

    def __init__(self, core: Core, adopter: Adopter) -> None:
        self.thread = threading.get_ident()
        self.workspaces = WorkspaceModel()
        self.workspace_shares: dict[str, float] = {}  # of the operands, in the last `run`
        self._core, self._adopter = core, adopter

    def pin(
        self, tensors: list[torch.Tensor], extents: list[int], headroom_bytes: int
    ) -> list[int]:
        """Begins an operator, as `Core.begin_operator` does, and adopts what is new to the core."""
        blocks = self._core.begin_operator(extents, headroom_bytes)
        if 0 in blocks:
            smallest_bytes = self._adopter.smallest_bytes
            strangers = [
                tensor
                for tensor, block, size_bytes in zip(tensors, blocks, extents[1::3], strict=True)
                if not block and size_bytes >= smallest_bytes
            ]
            if strangers and self._adopter.adopt(strangers):
                return self._core.begin_operator(extents, headroom_bytes)
        return blocks

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For operators that are not the program's own: recomputations and tiles."""
        if threading.get_ident() != self.thread:
            return info.run(*args, **kwargs)
        tensors, extents = find_operands(info, args, kwargs)
        operand_bytes = sum(extents[1::3])
        headroom_bytes = self.workspaces.predict(info, operand_bytes)
        try:
            self.pin(tensors, extents, headroom_bytes)
            result = info.run(*args, **kwargs)
        finally:
            outcome = self._core.end_operator(False)
            self.workspace_shares[info.name] = outcome.workspace_bytes / max(operand_bytes, 1)
        if headroom_bytes or outcome.hidden_bytes:
            self.workspaces.learn(info.name, operand_bytes, outcome.hidden_bytes)
        return result
