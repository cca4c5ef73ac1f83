"""Stochastic rounding to bfloat16. Rounded to the nearest, most updates would vanish."""

import functools

import numpy as np
import torch
import xxhash

_PERIOD = 2**16  # the bits that rounding removes have so many values
_QUIET_NAN = 0x7FC00000


def round_at_random(values: torch.Tensor, seed: str) -> torch.Tensor:
    """Takes contiguous float32 values to one of their two bfloat16 neighbours, in place.

    The mean over seeds is the value itself. No generator is used, so a resumed run needs no state
    for this, and dropout draws what it would have.
    """
    count, start = values.numel(), xxhash.xxh3_64_intdigest(seed.encode()) % _PERIOD
    noise = _noise(values.device, 1 << (count // _PERIOD).bit_length())[start : start + count]
    # The clamp keeps a NaN's payload from carrying into the sign.
    values.view(-1).view(torch.int32).clamp_(max=_QUIET_NAN).add_(noise).bitwise_and_(-_PERIOD)
    return values


@functools.cache
def _noise(device: torch.device, periods: int) -> torch.Tensor:
    """Drawing a number for each weight would take longer than the rest of its update."""
    shuffled = np.random.RandomState(0).permutation(_PERIOD).astype(np.int32)
    return torch.tensor(shuffled, device=device).repeat(periods + 1)
