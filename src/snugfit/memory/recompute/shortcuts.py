"""Quicker ways to an operator's bits, from a little that is kept of its first run.

A dropout mask is kept as one bit an element. A batch norm keeps the statistics of its batch, which
take most of its time, and is made again as in evaluation.
"""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.memory.operands import span_bytes
from snugfit.torch_internals import OperatorInfo, bare_kernels, tensor_address

# Elements are packed so many at a time, which keeps NumPy's temporaries in the cache.
_BATCH = 2**17

_UNPACKED_BYTES_PER_SECOND = 3e9

# What is left of a batch norm's time. torch sums in vectors only where the channels are last.
_NORM_SHARE, _CHANNELS_LAST_NORM_SHARE = 1 / 6, 1 / 2


def seconds_again(info: OperatorInfo, args: tuple[Any, ...], result: Any, seconds: float) -> float:
    """How long it will take to recompute a call that has taken this long."""
    if is_mask(info, result):
        return float(result.nbytes / _UNPACKED_BYTES_PER_SECOND)
    if is_foldable_norm(info, args):
        return seconds * (_CHANNELS_LAST_NORM_SHARE if args[0].stride(1) == 1 else _NORM_SHARE)
    return seconds


def is_foldable_norm(info: OperatorInfo, args: tuple[Any, ...]) -> bool:
    """Whether torch computes it as one product and one sum, with a factor for each channel."""
    if info.name != "native_batch_norm" or not args[5]:
        return False
    batch, dtype = args[0], args[0].dtype
    layout = torch.channels_last_3d if batch.dim() == 5 else torch.channels_last
    return (
        batch.is_cpu
        and dtype in (torch.float32, torch.float64)
        and (batch.is_contiguous() or batch.is_contiguous(memory_format=layout))
        and all(v is None or (v.dtype is dtype and v.is_contiguous()) for v in args[1:5])
        and _folding_keeps_bits(dtype)
    )


def folded_norm(args: tuple[Any, ...], mean: torch.Tensor, scale: torch.Tensor) -> tuple[Any, ...]:
    """The arguments for evaluation. A variance of 1 leaves the factor that training had."""
    batch, weight, bias = args[:3]
    factor = scale if weight is None else scale * weight
    return batch, factor, bias, mean, torch.ones_like(mean), False, 0.0, 0.0


@functools.cache
def _folding_keeps_bits(dtype: torch.dtype) -> bool:
    """A compiler could fuse a product and a sum in one mode and not in the other."""
    with bare_kernels():
        batch = torch.arange(3 * 67 * 19, dtype=dtype, device="cpu").sin().view(3, 67, 19)
        args = batch + 2, batch[0, :, 0].clone(), batch[1, :, 0].clone(), None, None, True, 0, 1e-5
        first, mean, scale = torch.native_batch_norm(*args)
        return torch.equal(first, torch.native_batch_norm(*folded_norm(args, mean, scale))[0])


def is_mask(info: OperatorInfo, mask: Any) -> bool:
    """Whether this operator fills a stretch of memory with zeros and ones."""
    return (
        info.name == "bernoulli_"
        and mask.element_size() in (2, 4, 8)
        and 0 < span_bytes(mask) == mask.nbytes
    )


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
