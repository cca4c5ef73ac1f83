"""States to save, and comparing them bit for bit."""

import struct
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch

from snugfit.snapshots.parity import Layout
from support.budgets import digest


def bits(value):
    """Equal for two values only if their types and every bit are."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return value.shape, value.is_coalesced(), bits(value._indices()), bits(value._values())
        return value.dtype, value.shape, digest(value)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [bits(item) for item in value]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def drifting(step, items=3000):
    """A state in which something drifts, something stays, and something is new at every step."""
    noise = torch.randn(4, items, generator=torch.Generator().manual_seed(0))
    return {
        "weights": noise[0] + step * 1e-4 * noise[1],
        "frozen": noise[2].clone(),
        "moment": torch.randn(items, generator=torch.Generator().manual_seed(step + 1)),
        "step": step,
    }


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def file_of(folder, step):
    return max(folder.glob(f"*-step-{step}.*"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def ruin(path, offset):
    """Flips a byte of the content, and its parity with it, so that it cannot be repaired."""
    layout = Layout.of_file(path.stat().st_size)
    offset %= layout.content_bytes
    flip(path, offset)
    flip(path, range(offset, layout.stripe_bytes, layout.parity_bytes)[-1])
