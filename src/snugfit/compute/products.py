"""The one thing that a device computes: a product of matrices that are views of tensors.

An index along an axis has up to three digits, such as image, row and column. Each digit has a
stride, so the patches of an image are a matrix too, and no convolution needs a copy of them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

FLOAT_BYTES = 4

# The fewest elements in a row that are worth a vector load.
_VECTOR_LENGTH = 8


class Layout(NamedTuple):
    """A tensor of floats. Strides are in elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def memory(self) -> range:
        """The addresses from its first byte to its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return range(self.address, self.address + (last + 1) * FLOAT_BYTES)

    def first(self, count: int) -> "Layout":
        return self._replace(shape=(count, *self.shape[1:]))

    def unsqueeze(self, dim: int) -> "Layout":
        shape, strides = self.shape, self.strides
        return Layout(
            self.address, (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:])
        )


class Digit(NamedTuple):
    base: int
    stride: int
    dy: int = 0  # how far a step moves within an image
    dx: int = 0


Axis = tuple[Digit, ...]  # the most significant first


class Window(NamedTuple):
    """Where the first element lies in an image. Whatever lies outside it is zero."""

    y: int
    x: int
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class Matrix:
    memory: range
    rows: Axis
    columns: Axis
    batch_stride: int = 0
    offset: int = 0  # of the first element, which is negative if that is padding
    window: Window | None = None

    @property
    def transposed(self) -> "Matrix":
        return replace(self, rows=self.columns, columns=self.rows)

    @property
    def is_column_major(self) -> bool:
        return _closeness(self.rows) > _closeness(self.columns)


@dataclass(frozen=True, slots=True)
class Product:
    """For each batch, `result = alpha * left @ right.T + beta * bias`."""

    left: Matrix
    right: Matrix
    result: Matrix
    batches: int = 1
    bias: Matrix | None = None
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The result's rows and columns, and the length of each sum."""
        return _length(self.left.rows), _length(self.right.rows), _length(self.left.columns)

    @property
    def row_major(self) -> "Product":
        """The same product, arranged so that neighbours in a row are neighbours in memory."""
        if not self.result.is_column_major:
            return self
        bias = self.bias and self.bias.transposed
        return replace(
            self, left=self.right, right=self.left, result=self.result.transposed, bias=bias
        )


def matrix_product(
    left: Layout,
    right: Layout,
    result: Layout,
    bias: Layout | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Product:
    """Of matrices, or of batches of them. The bias has the result's shape."""
    batches = math.prod(result.shape[:-2])
    added = _matrix(bias) if bias else None
    return Product(
        _matrix(left), _matrix(right).transposed, _matrix(result), batches, added, alpha, beta
    )


def _matrix(layout: Layout) -> Matrix:
    *batch, rows, columns = map(Digit, layout.shape, layout.strides)
    return Matrix(layout.memory, (rows,), (columns,), batch[0].stride if batch else 0)


def _length(axis: Axis) -> int:
    return math.prod(digit.base for digit in axis)


def _closeness(axis: Axis) -> tuple[bool, int, int]:
    """Greater for an axis whose elements come in longer runs, with smaller gaps."""
    digits = [digit for digit in reversed(axis) if digit.base > 1]
    stride, run = digits[0].stride if digits else 0, 1
    for digit in digits:
        if not stride or digit.stride != stride * run:
            break
        run *= digit.base
    return run >= _VECTOR_LENGTH, -stride, run
