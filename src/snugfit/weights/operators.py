"""The product with encoded weights, as an operator. A budget sees it as it sees torch's own.

`product(inputs, parts, layout, precision, is_transposed, narrow, up, down, scaling)` is
`inputs @ weights.T + narrow @ up.T`, or if it is transposed, `inputs @ weights + narrow @ up`.

With `down`, `narrow` is `inputs.detach() @ down.T * scaling`, and the inputs' gradient along that
path is added here too. So LoRA costs no pass over a large tensor in either direction, and only
torch's own node holds the inputs, which lets a budget drop them.
"""

from collections.abc import Callable
from typing import Any

import torch

from snugfit.torch_internals import bare_kernels, define_operator
from snugfit.weights import kernels, on_gpu
from snugfit.weights.kernels import Layout


def _new_product(
    inputs: torch.Tensor, parts: Any, layout: list[int], _: int, is_transposed: bool, *rest: Any
) -> torch.Tensor:
    depth, columns = layout[1:3] if is_transposed else layout[2:0:-1]
    if inputs.shape[1:] != (depth,) or inputs.dtype != torch.float32:
        raise RuntimeError(
            f"Inputs of the shape {list(inputs.shape)} and the type {inputs.dtype} cannot be "
            f"multiplied by float32 weights of the shape {[depth, columns]}."
        )
    return inputs.new_empty(len(inputs), columns)


def _product(*args: Any) -> torch.Tensor:
    return kernels.multiply_into(_new_product(*args), *args)


def _product_on_gpu(
    inputs: torch.Tensor,
    parts: list[torch.Tensor],
    layout: list[int],
    precision: int,
    is_transposed: bool,
    narrow: torch.Tensor | None,
    up: torch.Tensor | None,
    *_: Any,
) -> torch.Tensor:
    with bare_kernels():  # autocast is on in a backward pass that a program starts under it
        result = on_gpu.multiply(inputs, parts, Layout(*layout), is_transposed)
        if narrow is not None and up is not None:
            result.addmm_(narrow, up if is_transposed else up.T)
    return result


def _thin(few_rows: torch.Tensor, large: torch.Tensor, *, is_transposed: bool) -> torch.Tensor:
    """With the large matrix in the weights' place. On such shapes MKL can be ten times as slow."""
    if large.is_cuda or torch.is_grad_enabled():  # weights get no second derivative
        return few_rows @ (large if is_transposed else large.T)
    weights = [large.contiguous()], Layout(0, *large.shape), 0
    return product(few_rows, *weights, is_transposed, None, None, None, 1.0)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        _, *ctx.weights, ctx.is_transposed, narrow, up, down, ctx.scaling = args
        ctx.save_for_backward(narrow, up, down)
        return run(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        [gradient], (narrow, up, down), turned = gradients, ctx.saved_tensors, ctx.is_transposed
        _, wants_inputs, *_, wants_up, _, _ = ctx.needs_input_grad
        for_inputs = for_narrow = for_up = None
        if narrow is not None:
            for_narrow = _thin(up if turned else up.T, gradient, is_transposed=False).T
        if wants_up:
            for_up = _thin(narrow.T, gradient, is_transposed=True)
            for_up = for_up if turned else for_up.T
        if wants_inputs:
            through = None if down is None else for_narrow * ctx.scaling
            for_inputs = product(gradient, *ctx.weights, not turned, through, down, None, 1.0)
        return None, for_inputs, None, None, None, None, for_narrow, for_up, None, None


product = define_operator(
    "frozen_product(Tensor inputs, Tensor[] parts, int[] layout, int precision, "
    "bool is_transposed, Tensor? narrow, Tensor? up, Tensor? down, float scaling) -> Tensor",
    {"CPU": _product, "CUDA": _product_on_gpu},
    _new_product,
    _Product,
)
