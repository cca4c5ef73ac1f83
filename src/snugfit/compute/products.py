"""What a device computes: products of matrices that are views of tensors, and a softmax between.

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
    encoding: int = 0  # as in a GGUF file. Only a right operand has one, and only in whole eights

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
    accumulates: bool = False  # it adds to the result, and has no bias
    scales: Matrix | None = None  # of an encoded operand, a row for each block. It has no bias

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """In the order of the kernel's arguments. A missing bias is never read."""
        return self.left, self.right, self.bias or self.scales or self.left, self.result

    @property
    def written(self) -> tuple[Matrix, ...]:
        return (self.result,)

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


@dataclass(frozen=True, slots=True)
class Softmax:
    """Turns each row of attention's scores into its weights. Both are contiguous.

    With no `slopes` it gives `totals`, each row's logarithm of its sum. Otherwise it takes them,
    and also turns the weights' gradient in `slopes` into that of the scores.
    """

    scores: Matrix
    totals: Matrix
    slopes: Matrix | None = None
    causal_rows: int = 0  # of each head, if a row sees no column after its own

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.scores, self.totals, self.slopes or self.scores

    @property
    def written(self) -> tuple[Matrix, ...]:
        return self.scores, self.slopes or self.totals

    @property
    def sizes(self) -> tuple[int, int]:
        return _length(self.scores.rows), _length(self.scores.columns)


Step = Product | Softmax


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
    added = as_matrix(bias) if bias else None
    return Product(
        as_matrix(left), as_matrix(right).transposed, as_matrix(result), batches, added, alpha, beta
    )


def as_matrix(layout: Layout) -> Matrix:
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
