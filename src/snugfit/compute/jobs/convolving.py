"""`convolution` and `convolution_backward`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.convolutions import Convolution
from snugfit.compute.jobs.job import Job, are_floats, empty_result, layout_of
from snugfit.compute.products import Layout, Product
from snugfit.torch_internals import gives_channels_last

_aten: Any = torch.ops.aten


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
        return empty_result(shape, order)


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


def _can_convolve(
    images: Tensor, weight: Tensor, others: Sequence[Tensor], settings: Sequence[Any]
) -> bool:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if is_transposed or any(output_padding) or not are_floats(images, weight, *others):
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
