"""A dropout mask is kept as one bit an element, which is quicker to unpack than to draw again."""

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.memory.operands import span_bytes
from snugfit.torch_internals import OperatorInfo, tensor_address

# Elements are packed so many at a time, which keeps NumPy's temporaries in the cache.
_BATCH = 2**17

_UNPACKED_BYTES_PER_SECOND = 3e9


def is_mask(info: OperatorInfo, mask: Any) -> bool:
    """Whether this operator fills a stretch of memory with zeros and ones."""
    return (
        info.name == "bernoulli_"
        and mask.element_size() in (2, 4, 8)
        and 0 < span_bytes(mask) == mask.nbytes
    )


def unpacking_seconds(info: OperatorInfo, result: Any) -> float | None:
    return result.nbytes / _UNPACKED_BYTES_PER_SECOND if is_mask(info, result) else None


def pack(mask: torch.Tensor) -> tuple[NDArray[np.uint8], ...]:
    words = _words(mask)
    return tuple(np.packbits(words[at : at + _BATCH] != 0) for at in range(0, len(words), _BATCH))


def _unpack(mask: torch.Tensor, batches: tuple[NDArray[np.uint8], ...]) -> torch.Tensor:
    unit = torch.ones(1, dtype=mask.dtype, device="cpu")
    words, one = _words(mask), _words(unit)[0]
    for index, bits in enumerate(batches):
        batch = words[index * _BATCH : (index + 1) * _BATCH]
        np.multiply(np.unpackbits(bits, count=len(batch)), one, out=batch, dtype=words.dtype)
    return mask


UNPACK = OperatorInfo("unpack_mask", _unpack, ((0, True),), (), resizes=False)


def _words(tensor: torch.Tensor) -> NDArray[Any]:
    """Its memory, without exporting it as `numpy()` would."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor_address(tensor))
    return np.frombuffer(memoryview(memory), f"u{tensor.element_size()}")
