"""The product with frozen weights, of `weights/operators.py`. It is cut by tokens."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.jobs.job import Job, are_floats, layout_of
from snugfit.compute.products import Digit, Matrix, Product, Step, as_matrix
from snugfit.torch_internals import is_ordinary, tensor_address

# By their numbers in a GGUF file: float32, and those of `encodings.cl`.
ENCODINGS = 0, 1, 2, 6, 8, 12, 13, 14, 30

# Both sides decode every weight, which fewer tokens do not repay.
_MIN_TOKENS = 32

_operators: Any = torch.ops.snugfit


def frozen_product(
    inputs: Tensor, parts: list[Tensor], layout: list[int], *rest: Any
) -> Job | None:
    (encoding, rows, columns, *_), (_, is_transposed, narrow, up, *_) = layout, rest
    if encoding not in ENCODINGS or columns % 8 or rows < 8 or not is_ordinary(parts[0]):
        return None
    if inputs.shape[1:] != (rows if is_transposed else columns,) or len(inputs) < _MIN_TOKENS:
        return None
    low_rank = () if narrow is None or up is None else (narrow, up)
    if not are_floats(inputs, *low_rank):
        return None
    return _FrozenProduct((inputs, parts[0], *low_rank), layout, rest)


class _FrozenProduct(Job):
    """The device multiplies in float32, whatever the precision of the CPU's part."""

    def __init__(self, operands: tuple[Tensor, ...], layout: list[int], rest: Any) -> None:
        (encoding, rows, columns, *_), tokens = layout, len(operands[0])
        self._layout, self._rest, self._is_transposed = layout, rest, rest[1]
        shape = tokens, columns if self._is_transposed else rows
        super().__init__(operands, shape, 2 * tokens * rows * columns, (encoding, *rest[:2]))

    def begin(self, count: int) -> list[Step]:
        inputs, _, *low_rank = self.operands
        self._results["product"] = whole = inputs.new_empty(self._shape)
        result = as_matrix(layout_of(whole).first(count))
        factors = [(inputs, self._weights())]
        factors += [(low_rank[0], as_matrix(layout_of(low_rank[1])))] if low_rank else []
        return [
            Product(
                as_matrix(layout_of(left).first(count)),
                right.transposed if self._is_transposed else right,
                result,
                accumulates=bool(index),
            )
            for index, (left, right) in enumerate(factors)
        ]

    def run_rest(self, count: int) -> None:
        (inputs, data, *low_rank), rest = self.operands, list(self._rest)
        rest[2] = low_rank[0][count:] if low_rank else None
        part = _operators.frozen_product.default(inputs[count:], [data], self._layout, *rest)
        self._results["product"][count:].copy_(part)

    def finish(self) -> Tensor:
        return self._results["product"]

    def _weights(self) -> Matrix:
        """The two halves of each head's rows may be stored interleaved."""
        (encoding, rows, columns, head_rows, *_), data = self._layout, self.operands[1]
        memory = range(tensor_address(data), tensor_address(data) + data.nbytes)
        matrix = Matrix(memory, (Digit(rows, columns),), (Digit(columns, 1),), encoding=encoding)
        if not head_rows:
            return matrix
        heads = Digit(rows // head_rows, head_rows * columns)
        halves = Digit(2, columns), Digit(head_rows // 2, 2 * columns)
        return dataclasses.replace(matrix, rows=(heads, *halves))
