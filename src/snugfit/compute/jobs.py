"""Cuts torch's heavy operators in two: the first rows or images for the device, the rest for torch.

Each function takes an operator's arguments. It returns None for whatever it is not sure of, errors
included, which torch then runs or refuses as ever.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.convolutions import Convolution
from snugfit.compute.products import FLOAT_BYTES, Layout, Product, matrix_product
from snugfit.torch_internals import gives_channels_last, is_ordinary, tensor_address

# The two sides never write the same line of a cache, which not every device could merge.
_LINE_FLOATS = 64 // FLOAT_BYTES

_aten: Any = torch.ops.aten


class Job(ABC):
    """`count` is always the number of units that the device takes."""

    def __init__(
        self, operands: Sequence[Tensor], shape: Sequence[int], flops: int, settings: Hashable
    ) -> None:
        """`shape` is that of the result that is cut, along its first dimension."""
        self.operands, self.flops, self.units = operands, flops, shape[0]
        self.granule = _LINE_FLOATS // math.gcd(_LINE_FLOATS, math.prod(shape[1:]))
        self._shape, self._settings = shape, settings
        self._results: dict[str, Tensor] = {}

    @property
    def key(self) -> Hashable:
        """The same for jobs that are laid out alike, with sizes within about a fifth."""
        forms = [
            (*(round(3 * math.log2(n)) for n in t.shape), t.stride(-1) == 1) for t in self.operands
        ]
        return type(self), self._settings, self.can_split, *forms

    @property
    def can_split(self) -> bool:
        return self.units > self.granule

    @property
    def largest_bytes(self) -> int:
        spans = [len(layout_of(operand).memory) for operand in self.operands]
        return max(math.prod(self._shape) * FLOAT_BYTES, *spans)

    def count_for(self, share: float) -> int:
        """Both sides get something, unless the share is 0 or 1 or the job cannot be split."""
        if share in (0, 1) or not self.can_split:
            return round(share) * self.units
        granules = round(share * self.units / self.granule)
        return min(max(granules, 1), (self.units - 1) // self.granule) * self.granule

    def discard(self) -> None:
        """Frees what `begin` has allocated."""
        self._results.clear()

    @abstractmethod
    def begin(self, count: int) -> list[Product]:
        """Allocates the results, and returns the device's work."""

    @abstractmethod
    def run_rest(self, count: int) -> None:
        """torch's work, while the device does its own."""

    @abstractmethod
    def finish(self) -> Any:
        """The operator's result, once both are done."""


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


class _Convolving(Job):
    """`settings` are torch's, from the stride to the groups."""

    def __init__(
        self,
        images: Tensor,
        weight: Tensor,
        others: Sequence[Tensor],
        settings: Sequence[Any],
        wanted: tuple[bool, ...] = (),
    ) -> None:
        stride, padding, dilation, _, _, groups = self._arguments = settings
        self._images, self._weight, self._wanted = images, weight, wanted
        self._convolution = convolution = Convolution(
            _in_plane(stride, images, 1),
            _in_plane(padding, images, 0),
            _in_plane(dilation, images, 1),
            groups,
        )
        self.output_shape = _output_shape(convolution, images, weight)
        flops = 2 * math.prod(self.output_shape) * weight[0].numel() * max(sum(wanted[:2]), 1)
        cut_shape = images.shape if wanted else self.output_shape
        super().__init__((images, weight, *others), cut_shape, flops, (convolution, wanted))

    def _empty(self, shape: Sequence[int]) -> Tensor:
        """Laid out as torch's own result would be."""
        images, weight = (t.unsqueeze(2) if t.dim() == 3 else t for t in self.operands[:2])
        stride, padding, dilation, groups = dataclasses.astuple(self._convolution)
        order = list(range(len(shape)))
        if gives_channels_last(images, weight, (stride, padding, dilation, False, (0, 0), groups)):
            order.append(order.pop(1))
        return torch.empty_permuted(shape, order, dtype=torch.float32, device="cpu")


class _Forward(_Convolving):
    def begin(self, count: int) -> list[Product]:
        whole = self._results["output"] = self._empty(self.output_shape)
        images, output = _plane(self._images).first(count), _plane(whole).first(count)
        bias = layout_of(self.operands[2]) if len(self.operands) > 2 else None
        return [self._convolution.forward(images, _plane(self._weight), bias, output)]

    def run_rest(self, count: int) -> None:
        bias = self.operands[2] if len(self.operands) > 2 else None
        rest = _aten.convolution.default(self._images[count:], self._weight, bias, *self._arguments)
        self._results["output"][count:].copy_(rest)  # torch's kernels take no output

    def finish(self) -> Tensor:
        return self._results["output"]


class _Backward(_Convolving):
    """Each side sums the weight's gradient over its own images."""

    def begin(self, count: int) -> list[Product]:
        convolution, results, products = self._convolution, self._results, []
        output = _plane(self.operands[2]).first(count)
        if self._wanted[0]:
            results["images"] = self._empty(self._images.shape)
            images = _plane(results["images"]).first(count)
            products += convolution.input_gradient(images, _plane(self._weight), output)
        if self._wanted[1]:
            results["weight"] = self._empty(self._weight.shape)
            images = _plane(self._images).first(count)
            products.append(convolution.weight_gradient(images, _plane(results["weight"]), output))
        return products

    def run_rest(self, count: int) -> None:
        images, weight, output = self.operands
        wanted = [*self._wanted[:2], False]
        for_images, for_weight, _ = _aten.convolution_backward.default(
            output[count:], images[count:], weight, None, *self._arguments, wanted
        )
        if wanted[0]:
            self._results["images"][count:].copy_(for_images)
        if wanted[1]:
            self._results["rest of weight"] = for_weight

    def finish(self) -> tuple[Tensor | None, ...]:
        results, output = self._results, self.operands[2]
        if "rest of weight" in results:
            results["weight"] += results.pop("rest of weight")
        for_bias = output.sum([0, *range(2, output.dim())]) if self._wanted[2] else None
        return results.get("images"), results.get("weight"), for_bias


def mm(left: Tensor, right: Tensor) -> Job | None:
    return _MatrixProduct(left, right, None, 1, 1) if _can_multiply(left, right, 2) else None


def bmm(left: Tensor, right: Tensor) -> Job | None:
    return _MatrixProduct(left, right, None, 1, 1) if _can_multiply(left, right, 3) else None


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Job | None:
    if not (_can_multiply(left, right, 2) and _are_floats(bias) and bias.dim() <= 2):
        return None
    shape = len(left), right.shape[1]
    if any(n not in (1, whole) for n, whole in zip(bias.shape[::-1], shape[::-1], strict=False)):
        return None
    # With a factor of 0, torch ignores even a NaN.
    if not all(isinstance(x, int | float) and 1e-30 < abs(x) < 1e30 for x in (alpha, beta)):
        return None
    return _MatrixProduct(left, right, bias.expand(shape), alpha, beta)


def convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Job | None:
    others = () if bias is None else (bias,)
    if not _can_convolve(images, weight, others, settings):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    job = _Forward(images, weight, others, settings)
    return job if min(job.output_shape) > 0 else None


def convolution_backward(output: Tensor, images: Tensor, weight: Tensor, *rest: Any) -> Job | None:
    _, *settings, wanted = rest
    if not (any(wanted[:2]) and _can_convolve(images, weight, (output,), settings)):
        return None
    job = _Backward(images, weight, (output,), settings, tuple(wanted))
    return job if job.output_shape == output.shape else None


JOBS: dict[str, Callable[..., Job | None]] = {
    function.__name__: function for function in (mm, bmm, addmm, convolution, convolution_backward)
}


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor_address(tensor), tuple(tensor.shape), tensor.stride())


def _are_floats(*tensors: Tensor) -> bool:
    return all(t.dtype is torch.float32 and is_ordinary(t) and t.numel() for t in tensors)


def _can_multiply(left: Tensor, right: Tensor, dims: int) -> bool:
    if not (_are_floats(left, right) and left.dim() == right.dim() == dims):
        return False
    return left.shape[-1] == right.shape[-2] and left.shape[:-2] == right.shape[:-2]


def _can_convolve(
    images: Tensor, weight: Tensor, others: Sequence[Tensor], settings: Sequence[Any]
) -> bool:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if is_transposed or any(output_padding) or not _are_floats(images, weight, *others):
        return False
    if images.dim() not in (3, 4) or weight.dim() != images.dim():
        return False
    if images.dim() == 3 and not images.is_contiguous():
        return False  # torch lays its output out by one rule, and its gradients by another
    if any(len(sizes) not in (1, images.dim() - 2) for sizes in (stride, padding, dilation)):
        return False
    if min(*stride, *dilation, groups) < 1 or min(padding) < 0:
        return False
    return bool(images.shape[1] == weight.shape[1] * groups and len(weight) % groups == 0)


def _in_plane(sizes: Sequence[int], images: Tensor, neutral: int) -> tuple[int, int]:
    """A convolution in one dimension is one in two, on images of height 1."""
    return neutral if images.dim() == 3 else sizes[0], sizes[-1]


def _plane(tensor: Tensor) -> Layout:
    return layout_of(tensor).unsqueeze(2) if tensor.dim() == 3 else layout_of(tensor)


def _output_shape(convolution: Convolution, images: Tensor, weight: Tensor) -> tuple[int, ...]:
    sides = [
        (images.shape[d] + 2 * convolution.padding[d] - 1 - convolution.dilation[d] * (taps - 1))
        // convolution.stride[d]
        + 1
        for d, taps in enumerate(weight.shape[2:], 2 - weight.dim())
    ]
    return len(images), len(weight), *sides
