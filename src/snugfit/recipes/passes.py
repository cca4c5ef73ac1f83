"""Takes a step's accumulated batches together, since each pass reads the frozen weights again."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.units import MIB
from snugfit.weights.tensor import matrix_of

# The interpreter, and the weights that are in use or on their way.
_FIXED_BYTES = 400 * MIB

_MAX_TOKENS = 4096  # past this, reading takes no time beside the products

Rows = list[list[int]]  # of a pass: the items in each


def choose_pass_tokens(network: Any, batch_tokens: int, budget_bytes: float) -> int:
    """Those of the largest batch, which must fit anyway. More, if the weights cannot all stay."""
    weights = list(network.parameters())
    stored_bytes = sum(m.extent.size_bytes for m in map(matrix_of, weights) if m)
    room_bytes = budget_bytes - _FIXED_BYTES - sum(4 * w.nbytes for w in weights if w.requires_grad)
    if stored_bytes <= max(room_bytes, _FIXED_BYTES):
        return batch_tokens
    # Each layer's input is kept, and all of one layer's activations with their gradients.
    config = network.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    token_bytes = 4 * ((config.num_hidden_layers + 12) * config.hidden_size + 7 * inner)
    fitting = 2 ** math.floor(math.log2(max(room_bytes / token_bytes, 1)))
    return int(max(batch_tokens, min(fitting, _MAX_TOKENS)))


class Passes:
    def __init__(self, tokens: NDArray[np.uint32], max_tokens: int, packs: bool) -> None:
        """`max_tokens` counts padding. If it `packs`, short items share a row."""
        self._tokens, self._max_tokens, self._packs = tokens, max_tokens, packs

    def of(self, batches: Sequence[list[int]]) -> list[Rows]:
        passes: list[Rows] = []
        for batch in batches:
            if passes and self._max_tokens:
                rows = self._rows([item for row in passes[-1] for item in row] + batch)
                if len(rows) * int(self._tokens[rows[0][0]]) <= self._max_tokens:
                    passes[-1] = rows
                    continue
            passes.append([[item] for item in batch])
        return passes

    def _rows(self, items: list[int]) -> Rows:
        """Longest first, each goes into the first row that has room. The longest sets the width."""
        rows: Rows = []
        left: list[int] = []
        for length, item in sorted(((int(self._tokens[i]), i) for i in items), reverse=True):
            at = next((at for at, room in enumerate(left) if self._packs and length <= room), None)
            if at is None:
                at = len(rows)
                rows.append([])
                left.append(int(self._tokens[rows[0][0]]) if at else length)
            rows[at].append(item)
            left[at] -= length
        return rows
