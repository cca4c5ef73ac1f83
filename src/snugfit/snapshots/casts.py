"""Casts between the bits of float types, the same on every machine and without torch."""

import numpy as np

from snugfit.snapshots.codec import Buffer


def cast(data: Buffer, source: str, target: str) -> Buffer:
    """Between any two of float32, float16 and bfloat16. It rounds to the nearest, ties to even."""
    if source == target:
        return data
    if source == "bfloat16":
        bits = data.view(np.uint16).astype(np.uint32)
        bits <<= 16
    else:
        bits = data.view(source).astype(np.float32, copy=False).view(np.uint32)

    if target == "bfloat16":
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        rounded[np.isnan(bits.view(np.float32))] = 0x7FC0
        return rounded.astype(np.uint16).view(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        return bits.view(np.float32).astype(target, copy=False).view(np.uint8)
