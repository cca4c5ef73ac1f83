"""Casts between the bits of float types, the same on every machine and without torch."""

import numpy as np
from numpy.typing import NDArray

from snugfit.snapshots.codec import Buffer


def cast(data: Buffer, source: str, target: str) -> Buffer:
    """Between any two of float32, float16 and bfloat16. It rounds to the nearest, ties to even."""
    if source == target:
        return data
    if source == "bfloat16":
        bits = data.view(np.uint16).astype(np.uint32)
        bits <<= 16
    else:
        bits = _widen(data.view(np.uint16)) if source == "float16" else data.view(np.uint32)

    if target == "bfloat16":
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        rounded[np.isnan(bits.view(np.float32))] = 0x7FC0
        return rounded.astype(np.uint16).view(np.uint8)
    return (_narrow(bits) if target == "float16" else bits).view(np.uint8)


# NumPy converts halves in software on x86-64 and in hardware on aarch64, which quiets signalling
# NaNs. Digests cover those bits, so NaNs are converted here, as the software does.


def _widen(halves: NDArray[np.uint16]) -> NDArray[np.uint32]:
    with np.errstate(invalid="ignore"):
        floats = halves.view(np.float16).astype(np.float32)
    bits, is_nan = floats.view(np.uint32), np.isnan(floats)
    nans = halves[is_nan].astype(np.uint32)
    bits[is_nan] = nans >> 15 << 31 | 0x7F800000 | (nans & 0x3FF) << 13
    return bits


def _narrow(bits: NDArray[np.uint32]) -> NDArray[np.uint16]:
    with np.errstate(over="ignore", invalid="ignore"):
        halves = bits.view(np.float32).astype(np.float16).view(np.uint16)
    nans = bits[is_nan := np.isnan(bits.view(np.float32))]
    halves[is_nan] = nans >> 31 << 15 | 0x7C00 | np.maximum(nans >> 13 & 0x3FF, 1)
    return halves
