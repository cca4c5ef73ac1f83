"""Adafactor (Shazeer and Stern, 2018), with no momentum and with the learning rate as it is given.

A matrix's second moments are kept as the mean of each row and of each column. The update goes
through a piece of the gradient at a time, so it makes no tensor of the weight's size.
"""

import copy
import math
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from snugfit.errors import OptionError
from snugfit.optim.compact import stored_values
from snugfit.optim.in_backward import Group, InBackward
from snugfit.optim.rounding import round_at_random
from snugfit.optimizer_state import undo_casts
from snugfit.torch_internals import define_update

_TYPES = torch.float32, torch.bfloat16, torch.float64
_MOMENTS = "row_moments", "column_moments"

_PIECE_VALUES = 2**19 - 1
_LEAST_SQUARE = 1e-30
_FORGETTING = 0.8  # step t's gradient has the share t ** -0.8 in the moments


class Adafactor(InBackward):
    """Its state takes next to no memory, and `lr` means about what it does for AdamW.

    It needs no clipping, since it limits the root mean square of each weight's update to `lr`.
    bfloat16 weights are rounded at random. A sparse gradient, as from `nn.Embedding(sparse=True)`,
    touches only its own rows, unless there is `weight_decay`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        *,
        in_backward: bool = True,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0):
            raise OptionError(f"lr ({lr}) and weight_decay ({weight_decay}) cannot be negative.")
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, in_backward=in_backward)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for weight in param_group["params"]:
            if weight.requires_grad and not is_lazy(
                weight
            ):  # now, so that a first step is like the rest
                self._state_of(weight)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the moments to their weight's type."""
        if any(one and not one.keys() >= set(_MOMENTS) for one in state_dict["state"].values()):
            raise OptionError("This state is another optimizer's, and Adafactor cannot take it.")
        super().load_state_dict(own := copy.deepcopy(state_dict))
        undo_casts(self, own)

    def _update(self, group: Group, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            self._update_one(group, weight)

    def _update_one(self, group: Group, weight: torch.Tensor) -> torch.Tensor:
        gradient, rows, state = weight.grad, None, self._state_of(weight)
        assert gradient is not None
        if gradient.is_sparse and (group["weight_decay"] or not gradient.dense_dim()):
            gradient = gradient.to_dense()
        elif gradient.is_sparse:
            gradient = gradient.coalesce()
            gradient, [rows] = gradient.values(), gradient.indices()
        settings = state["step"] + 1, float(group["lr"]), float(group["weight_decay"])
        moments = (state[name] for name in _MOMENTS)
        norm: torch.Tensor = _update(stored_values(weight), gradient, rows, *moments, *settings)
        state["step"] += 1
        return norm

    def _state_of(self, weight: torch.Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.state[weight]
        if weight.dtype not in _TYPES:
            raise OptionError(
                f"Adafactor takes no {weight.dtype} weights. Use float32 or bfloat16."
            )
        if not state:
            dtype, shape = torch.promote_types(weight.dtype, torch.float32), _as_matrix(weight)
            zeros = (torch.zeros(size, dtype=dtype, device=weight.device) for size in shape)
            state.update(zip(_MOMENTS, zeros, strict=True), step=0)
        elif state[_MOMENTS[0]].device != weight.device:  # the model has been moved since
            state.update({name: state[name].to(weight.device) for name in _MOMENTS})
        return state


def _as_matrix(weight: torch.Tensor) -> tuple[int, int]:
    """A convolution has a row for each output. A vector is one row, so nothing is factored."""
    shape = weight.shape
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape.numel())


def _update_rows(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    rows: torch.Tensor | None,
    row_moments: torch.Tensor,
    column_moments: torch.Tensor,
    step: int,
    rate: float,
    weight_decay: float,
) -> torch.Tensor:
    """`gradient` is that of these rows, or of all. Returns its norm."""
    (height, width), share = _as_matrix(weight), step**-_FORGETTING
    column_moments.mul_(1 - share).add_(share * _LEAST_SQUARE)
    if weight.ndim == 1 and weight.dtype is not torch.bfloat16:  # most weights, in few operators
        update = column_moments.addcmul_(gradient, gradient, value=share).rsqrt().mul_(gradient)
        limit = torch.linalg.vector_norm(update).clamp_(min=math.sqrt(width))
        weight = weight.mul_(1 - rate * weight_decay) if weight_decay else weight
        weight.addcdiv_(update, limit, value=-rate * math.sqrt(width))
        return torch.as_tensor(torch.linalg.vector_norm(gradient))
    row_moments.mul_(1 - share).add_(share * _LEAST_SQUARE)
    if not gradient.numel():
        return row_moments.new_zeros(())
    weight, count = weight if weight.ndim > 1 else weight.view(1, -1), _PIECE_VALUES // width or 1
    pieces = gradient.reshape(-1, width).split(count)
    scratch = row_moments.new_empty(pieces[0].shape)

    def times(piece: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return torch.mul(piece, factors, out=scratch[: len(piece)])

    sums = []
    for piece in pieces:
        sums.append((squares := times(piece, piece)).sum(1))
        column_moments.add_(squares.sum(0), alpha=share / height)
    row_sums = torch.cat(sums)
    if rows is None:
        row_moments.add_(row_sums, alpha=share / width)
    else:
        row_moments.index_add_(0, rows, row_sums, alpha=share / width)

    column_factors, row_factors = (
        column_moments.rsqrt(),
        (row_moments / row_moments.mean()).rsqrt_(),
    )
    row_factors = row_factors if rows is None else row_factors[rows]
    norms = torch.cat([torch.linalg.vector_norm(times(p, column_factors), dim=1) for p in pieces])
    size = torch.linalg.vector_norm(norms.mul_(row_factors)).div_(math.sqrt(height * width))
    row_factors = row_factors.div_(size.clamp_(min=1)).view(-1, *[1] * (weight.ndim - 1))

    for start, piece in zip(range(0, len(row_sums), count), pieces, strict=True):
        part = slice(start, start + count)
        places = part if rows is None else rows[part]
        values = old = weight[places]
        if is_rounded := weight.dtype is torch.bfloat16:
            values = old.to(torch.float32, memory_format=torch.contiguous_format)
        if weight_decay:
            values.mul_(1 - rate * weight_decay)
        scaled = times(piece, column_factors) if pieces[1:] else scratch
        values.addcmul_(scaled.view(values.shape), row_factors[part], value=-rate)
        if is_rounded:
            old.copy_(round_at_random(values, f"{step}/{start}"))
        if rows is not None:
            weight[places] = old
    return row_sums.sum().sqrt_()


# One operator, since a budget would take longer over each of these small ones than it runs.
_update = define_update(
    "adafactor_update(Tensor(a!) weight, Tensor gradient, Tensor? rows, Tensor(b!) row_moments, "
    "Tensor(c!) column_moments, int step, float rate, float weight_decay) -> Tensor",
    _update_rows,
    lambda weight, *_: weight.new_empty(()),
)
