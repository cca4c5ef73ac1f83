"""The product with encoded weights, as an operator. A budget sees it as it sees torch's own.

`product(inputs, parts, layout, precision, is_transposed, narrow, up, down, scaling)` is
`inputs @ weights.T + narrow @ up.T`, or if it is transposed, `inputs @ weights + narrow @ up`.

With `down`, `narrow` is `inputs.detach() @ down.T * scaling`, and the inputs' gradient along that
path is added here too. So LoRA costs no pass over a large tensor in either direction, and only
torch's own node holds the inputs, which lets a budget drop them.
"""

from typing import Any

import torch

from snugfit.torch_internals import define_operator
from snugfit.weights import kernels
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


def _product(
    inputs: torch.Tensor,
    parts: list[torch.Tensor],
    layout: list[int],
    precision: int,
    is_transposed: bool,
    narrow: torch.Tensor | None,
    up: torch.Tensor | None,
    down: torch.Tensor | None,
    scaling: float,
) -> torch.Tensor:
    result = _new_product(inputs, parts, layout, precision, is_transposed)
    low_rank = None if narrow is None or up is None else (narrow.contiguous(), up.contiguous())
    if result.numel():
        kernels.available()[0].multiply(
            inputs.contiguous(), parts, Layout(*layout), precision, is_transposed, low_rank, result
        )
    return result


def _thin(few_rows: torch.Tensor, large: torch.Tensor, *, is_transposed: bool) -> torch.Tensor:
    """With the large matrix in the weights' place. On such shapes MKL can be ten times as slow."""
    if torch.is_grad_enabled():  # for a second derivative, which weights do not get
        return few_rows @ (large if is_transposed else large.T)
    weights = [large.contiguous()], Layout(0, *large.shape), 0
    return product(few_rows, *weights, is_transposed, None, None, None, 1.0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.parts, ctx.layout, ctx.precision, ctx.is_transposed, *low_rank, ctx.scaling = inputs
    ctx.save_for_backward(*low_rank)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    (narrow, up, down), is_transposed = ctx.saved_tensors, ctx.is_transposed
    for_inputs = for_narrow = for_up = None
    if narrow is not None:
        for_narrow = _thin(up if is_transposed else up.T, gradient, is_transposed=False).T
        if ctx.needs_input_grad[6]:
            for_up = _thin(narrow.T, gradient, is_transposed=True)
            for_up = for_up if is_transposed else for_up.T
    if ctx.needs_input_grad[0]:
        through = None if down is None else for_narrow * ctx.scaling
        weights = ctx.parts, ctx.layout, ctx.precision
        for_inputs = product(gradient, *weights, not is_transposed, through, down, None, 1.0)
    return for_inputs, [None] * len(ctx.parts), None, None, None, for_narrow, for_up, None, None


product = define_operator(
    "frozen_product(Tensor inputs, Tensor[] parts, int[] layout, int precision, "
    "bool is_transposed, Tensor? narrow, Tensor? up, Tensor? down, float scaling) -> Tensor",
    _product,
    _new_product,
)
torch.library.register_autograd("snugfit::frozen_product", _backward, setup_context=_save)
