"""Releases the pages of results that are mostly zeros, or mostly unused."""

from typing import Any

from snugfit.memory.cpu.core import Core
from snugfit.ops.table import Zeros
from snugfit.torch_internals import OperatorInfo, is_ordinary, tensor_address

# Searching a result for zero pages pays once it takes this share of the room.
_MIN_SHARE = 1 / 8


def run_zeroed(
    core: Core, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """In plain PyTorch untouched memory has no pages, but a reused frame holds anything."""
    try:
        core.allocate_zeroed(True)
        return info.run(*args, **kwargs)
    finally:
        core.allocate_zeroed(False)


def release_zero_pages(core: Core, info: OperatorInfo, result: Any, limit_bytes: int) -> int:
    """For an operator whose row has `zeros`. Returns how many bytes it has freed."""
    is_workspace = info.row.zeros is Zeros.WORKSPACE
    tensor = result[-1] if is_workspace else result
    if tensor is None or not is_ordinary(tensor):
        return 0
    min_bytes = _MIN_SHARE * (limit_bytes - core.counters().fixed_bytes)
    if not is_workspace and tensor.nbytes < min_bytes:
        return 0
    return int(core.release_zero_pages(tensor_address(tensor), tensor.nbytes))
