"""The product with frozen weights, of `weights/operators.py`. It is cut by tokens."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.jobs.job import Job, are_floats, layout_of
from snugfit.compute.products import Digit, Matrix, Product, Step, as_matrix
from snugfit.torch_internals import is_ordinary, tensor_address
from snugfit.weights.kernels import Layout, multiply_into
from snugfit.weights.on_gpu import block_scales

# By their numbers in a GGUF file: float32, and those of `encodings.cl`.
ENCODINGS = 0, 1, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 20, 23, 30, 255

# Both sides decode every weight, which fewer tokens do not repay.
_MIN_TOKENS = 32


def frozen_product(
    inputs: Tensor, parts: list[Tensor], numbers: list[int], *rest: Any
) -> Job | None:
    layout, (precision, is_transposed, narrow, up, *_) = Layout(*numbers), rest
    if layout.encoding not in ENCODINGS or not is_ordinary(parts[0]):
        return None
    if layout.columns % 8 or layout.scale_block % 8 or layout.rows < 8:
        return None
    depth = layout.rows if is_transposed else layout.columns
    low_rank = () if narrow is None or up is None else (narrow, up)
    if inputs.shape[1:] != (depth,) or len(inputs) < _MIN_TOKENS:
        return None
    if not are_floats(inputs, *low_rank):
        return None
    return _FrozenProduct(inputs, parts, low_rank, layout, precision, is_transposed)


class _FrozenProduct(Job):
    """The device multiplies in float32, whatever the precision of the CPU's part."""

    def __init__(
        self,
        inputs: Tensor,
        parts: list[Tensor],
        low_rank: tuple[Tensor, ...],
        layout: Layout,
        precision: int,
        is_transposed: bool,
    ) -> None:
        self._inputs, self._parts, self._low_rank = inputs, parts, low_rank
        self._layout, self._precision, self._is_transposed = layout, precision, is_transposed
        shape = len(inputs), layout.columns if self._is_transposed else layout.rows
        flops = 2 * len(inputs) * layout.rows * layout.columns
        settings = layout.encoding, precision, is_transposed
        super().__init__((inputs, parts[0], *low_rank), shape, flops, settings)

    def begin(self, count: int) -> list[Step]:
        self._results["product"] = whole = self._inputs.new_empty(self._shape)
        result = as_matrix(layout_of(whole).first(count))

        def multiply(left: Tensor, right: Matrix, **options: Any) -> Step:
            right = right.transposed if self._is_transposed else right
            return Product(as_matrix(layout_of(left).first(count)), right, result, **options)

        steps = [multiply(self._inputs, self._weights(), scales=self._scales())]
        if self._low_rank:
            narrow, up = self._low_rank
            steps.append(multiply(narrow, as_matrix(layout_of(up)), accumulates=True))
        return steps

    def run_rest(self, count: int) -> None:
        result, inputs = self._results["product"][count:], self._inputs[count:]
        low_rank = (self._low_rank[0][count:], self._low_rank[1]) if self._low_rank else ()
        weights = self._parts, self._layout, self._precision
        multiply_into(result, inputs, *weights, self._is_transposed, *low_rank)

    def finish(self) -> Tensor:
        return self._results["product"]

    def _weights(self) -> Matrix:
        """The two halves of each head's rows may be stored interleaved."""
        (encoding, rows, columns, head_rows, *_), data = self._layout, self._parts[0]
        memory = range(tensor_address(data), tensor_address(data) + data.nbytes)
        matrix = Matrix(memory, (Digit(rows, columns),), (Digit(columns, 1),), encoding=encoding)
        if not head_rows:
            return matrix
        heads = Digit(rows // head_rows, head_rows * columns)
        halves = Digit(2, columns), Digit(head_rows // 2, 2 * columns)
        return dataclasses.replace(matrix, rows=(heads, *halves))

    def _scales(self) -> Matrix | None:
        """Those of bitsandbytes, after the values of its 16 codes."""
        if not (block := self._layout.scale_block):
            return None
        scales = block_scales(self._layout, *self._parts[1:])
        self._results["scales"] = floats = torch.cat([self._parts[1][:16], scales])
        return Matrix(layout_of(floats).memory, (Digit(len(scales), 1),), (Digit(block, 0),))
