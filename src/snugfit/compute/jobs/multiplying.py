"""`mm`, `addmm` and `bmm`."""

import math
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.jobs.job import Job, are_floats, layout_of
from snugfit.compute.products import Product, matrix_product


def mm(left: Tensor, right: Tensor) -> Job | None:
    return _MatrixProduct(left, right, None, 1, 1) if _can_multiply(left, right, 2) else None


def bmm(left: Tensor, right: Tensor) -> Job | None:
    return _MatrixProduct(left, right, None, 1, 1) if _can_multiply(left, right, 3) else None


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Job | None:
    if not (_can_multiply(left, right, 2) and are_floats(bias) and bias.dim() <= 2):
        return None
    shape = len(left), right.shape[1]
    if any(n not in (1, whole) for n, whole in zip(bias.shape[::-1], shape[::-1], strict=False)):
        return None
    # With a factor of 0, torch ignores even a NaN.
    if not all(isinstance(x, int | float) and 1e-30 < abs(x) < 1e30 for x in (alpha, beta)):
        return None
    return _MatrixProduct(left, right, bias.expand(shape), alpha, beta)


class _MatrixProduct(Job):
    def __init__(
        self, left: Tensor, right: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> None:
        self._whole_shape = shape = (*left.shape[:-1], right.shape[-1])
        if left.dim() == 3 and len(left) == 1:  # cut by rows
            left, right, shape = left[0], right[0], shape[1:]
        operands = (left, right) if bias is None else (left, right, bias)
        super().__init__(operands, shape, 2 * math.prod(shape) * left.shape[-1], None)
        self._left, self._right, self._bias = left, right, bias
        self._alpha, self._beta = alpha, beta

    def begin(self, count: int) -> list[Product]:
        whole = self._results["product"] = self._left.new_empty(self._whole_shape)
        left, right = layout_of(self._left).first(count), layout_of(self._right)
        right = right.first(count) if self._right.dim() == 3 else right
        result = layout_of(whole.view(self._shape)).first(count)
        bias = None if self._bias is None else layout_of(self._bias).first(count)
        return [matrix_product(left, right, result, bias, self._alpha, self._beta)]

    def run_rest(self, count: int) -> None:
        left, right = self._left[count:], self._right
        result = self._results["product"].view(self._shape)[count:]
        if self._bias is not None:
            bias = self._bias[count:]
            torch.addmm(bias, left, right, beta=self._beta, alpha=self._alpha, out=result)
        elif right.dim() == 3:
            torch.bmm(left, right[count:], out=result)
        else:
            torch.mm(left, right, out=result)

    def finish(self) -> Tensor:
        return self._results["product"]


def _can_multiply(left: Tensor, right: Tensor, dims: int) -> bool:
    if not (are_floats(left, right) and left.dim() == right.dim() == dims):
        return False
    return left.shape[-1] == right.shape[-2] and left.shape[:-2] == right.shape[:-2]
