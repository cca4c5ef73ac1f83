"""Gives back the frames of results that are mostly zeros, or mostly unused."""

from typing import Any

from snugfit.memory.core import Core
from snugfit.torch_internals import Kernel, is_ordinary, tensor_address

# Their results are nearly all zeros. Looking for that pays once one takes this share of the room.
SPARSE_RESULTS = ("nll_loss_backward",)
_SPARSE_SHARE = 1 / 8

# Their last result is a workspace, of which two thirds stay untouched until the backward pass.
# Plain PyTorch has no pages for those, but the pool's frames are all resident.
ROOMY_WORKSPACES = ("mkldnn_rnn_layer",)


def run_zeroed(core: Core, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        core.allocate_zeroed(True)
        return kernel.run(*args, **kwargs)
    finally:
        core.allocate_zeroed(False)


def squeeze(core: Core, kernel: Kernel, result: Any, limit_bytes: int) -> int:
    """Returns how many bytes it has freed."""
    if kernel.name in ROOMY_WORKSPACES:
        result = result[-1]
    elif kernel.name not in SPARSE_RESULTS:
        return 0
    if result is None or not is_ordinary(result):
        return 0
    least_bytes = _SPARSE_SHARE * (limit_bytes - core.counters().fixed_bytes)
    if kernel.name in SPARSE_RESULTS and result.nbytes < least_bytes:
        return 0
    return core.squeeze(tensor_address(result), result.nbytes)
