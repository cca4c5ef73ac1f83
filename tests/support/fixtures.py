"""A store of each format version, and the states in it. Neither may ever change."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
FORMAT_1_RANKS = FORMAT_1.with_name("format-1-ranks")
FORMAT_2 = FORMAT_1.with_name("format-2")  # steps 10 and 30 of `format_1_state`, with its base


def _floats(count, salt):
    """From integers alone, so the same on every machine."""
    mixed = (np.arange(count, dtype=np.uint64) + np.uint64(salt << 20)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return torch.from_numpy((mixed >> np.uint64(40)).astype(np.float32) / 2**24 - 0.5)


def format_1_state(step):
    """Steps 10 (pinned), 20 (dropped), 25 (dropped) and 30. "frozen" is in a bf16 base."""
    weights = torch.zeros(20_000)
    weights[:5000] = _floats(5000, 1) * (1 - step / 2**16)
    return {
        "weights": weights,
        "half": (_floats(600, 2) + _floats(600, 3) * (step / 2**14)).half(),
        "double": _floats(300, 4).double() + _floats(300, 5).double() * (step / 2**30),
        "frozen": _floats(400, 6).bfloat16().float(),
        "layer": OrderedDict(kernel=_floats(24, step).view(2, 3, 4).permute(2, 0, 1)),
        "counts": np.arange(200) * step,
        "plain": {1: (None, True, -0.0, float("inf"), 2**70, "é", b"\0"), (2,): [np.float32(1.5)]},
    }


def format_1_rank_state(step, rank):
    """Steps 1 and 2 of two ranks, whose seeds were their ranks plus 70."""
    return {"shared": _floats(400, step), "own": _floats(400, 10 * step + rank), "rank": rank}
