"""A weight that is stored in bfloat16, and that a model sees and multiplies as float32.

Each use gets a float32 copy. To a budget that is a result which is cheap to make again, so it is
dropped at once. Gradients are float32.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from snugfit.errors import SnugfitError
from snugfit.ops.table import row_for
from snugfit.optim.in_backward import has_optimizer
from snugfit.torch_internals import (
    argument_roles,
    swap_keeping_hooks,
    without_overrides,
    wrapper_tensor,
)

# A smaller weight stays float32. So do vectors, whose values near 1 would move in steps of 1/256.
_MIN_VALUES = 2**14


def store_in_bfloat16(parameters: Iterable[torch.Tensor]) -> None:
    """Halves the memory of the large float32 ones. `Adafactor` can train them.

    Call it once the model is on its device, and before making the optimizer. `detach()`, `.data`
    and `state_dict()` then give the stored bfloat16 values.
    """
    for weight in parameters:
        if has_optimizer(weight):
            raise SnugfitError("Call store_in_bfloat16 before making the optimizer.")
        # A recurrent layer keeps weak references, and a weight that has any cannot be swapped.
        is_settled = type(weight) is CompactWeight or weakref.getweakrefcount(weight)
        if is_worth_halving(weight) and not is_settled:
            compact = _parameter(weight.detach().to(torch.bfloat16), weight.requires_grad)
            swap_keeping_hooks(weight, compact)  # in every module, so it stays tied


def is_worth_halving(weight: torch.Tensor) -> bool:
    return weight.ndim > 1 and weight.numel() >= _MIN_VALUES and weight.dtype is torch.float32


def stored_values(weight: torch.Tensor) -> torch.Tensor:
    return weight.stored if isinstance(weight, CompactWeight) else weight


class CompactWeight(torch.Tensor):
    stored: torch.Tensor

    @staticmethod
    def __new__(cls, stored: torch.Tensor) -> "CompactWeight":
        layout = stored.shape, stored.stride(), torch.float32, stored.device
        weight: CompactWeight = wrapper_tensor(cls, *layout)
        weight.stored = stored
        return weight

    def detach(self) -> torch.Tensor:
        return self.stored.detach()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            raise SnugfitError("Move or convert the model before store_in_bfloat16, not after.")

    def share_memory_(self) -> "CompactWeight":
        self.stored.share_memory_()
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["stored"], None

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """In float32, since a copy may be a running average, whose small changes would vanish."""
        copy = memo[id(self)] = torch.nn.Parameter(self.stored.float(), self.requires_grad)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _parameter, (self.stored, self.requires_grad)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CompactWeight({self.stored!r})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_overrides():
            if function is functional.embedding and kwargs["max_norm"] is None:
                return _take_rows(*args, kwargs)
            if function not in _PRODUCTS:
                return function(*args, **kwargs)
            args, kwargs = _replaced((args, kwargs), lambda w: _attach(w.stored.float(), w))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """For any other use. Autograd saves the weight itself, and its copy lasts one operator."""
        roles, kwargs = list(argument_roles(operator)), kwargs or {}
        given = dict(zip((name for name, *_ in roles), args, strict=False)) | kwargs
        written = [given[name] for name, _, is_written in roles if is_written and name in given]
        listed = (item for one in written for item in (one if isinstance(one, list) else [one]))
        if any(isinstance(item, cls) for item in listed):
            if not row_for(operator.overloadpacket.__name__).overwrites:
                raise SnugfitError(
                    f"{operator.overloadpacket} would round a change to a bfloat16 weight away. "
                    "Train such weights with snugfit.optim.Adafactor."
                )
            operator(*_replaced(args, stored_values), **kwargs)
            return args[0]
        if any(aliased and isinstance(given.get(name), cls) for name, aliased, _ in roles):
            views = operator(*_replaced(args, stored_values), **kwargs)
            with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
                return cls(views) if isinstance(views, torch.Tensor) else [*map(cls, views)]
        args, kwargs = _replaced((args, kwargs), lambda weight: weight.stored.float())
        return operator(*args, **kwargs)


class _Widened(torch.autograd.Function):
    """Passes the copy's gradient to the weight. The copy is made outside, where it is recorded."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: CompactWeight) -> torch.Tensor:
        ctx.mark_dirty(values)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradients[0]


class _Rows(torch.autograd.Function):
    """An embedding, which widens only the rows that it takes."""

    @staticmethod
    def forward(ctx: Any, indices: torch.Tensor, weight: CompactWeight, options: Any) -> Any:
        ctx.save_for_backward(indices)
        padding = -1 if options["padding_idx"] is None else options["padding_idx"] % len(weight)
        ctx.settings = len(weight), padding, options["scale_grad_by_freq"], options["sparse"]
        return torch.embedding(weight.stored, indices).float()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        gradient = torch.ops.aten.embedding_backward(*gradients, *ctx.saved_tensors, *ctx.settings)
        return None, gradient, None


_attach: Any = _Widened.apply
_take_rows: Any = _Rows.apply


def _parameter(stored: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """`nn.Parameter` would insist that `detach` keep the class. It marks a subclass in this way."""
    weight = CompactWeight(stored).requires_grad_(requires_grad)
    vars(weight)["_is_param"] = True
    return weight


def _replaced(value: Any, replace: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_replaced(item, replace) for item in value]
    if isinstance(value, dict):
        return {name: _replaced(item, replace) for name, item in value.items()}
    return replace(value) if isinstance(value, CompactWeight) else value


_PRODUCTS = {
    *(functional.linear, functional.multi_head_attention_forward, torch.einsum),
    *(getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
    *(torch.addmm, torch.mm, torch.bmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
}
