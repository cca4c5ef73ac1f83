"""What stands in `.grad` after an update inside backward, so that no use passes in silence."""

import weakref
from typing import Any

import torch

from snugfit.errors import SnugfitError
from snugfit.torch_internals import clipping_norm, wrapper_tensor

_aten: Any = torch.ops.aten


class SpentGradient(torch.Tensor):
    """It has no memory. It knows its norm, which trainers log, and it can be zeroed."""

    _weight: "weakref.ref[torch.Tensor]"
    _norm: torch.Tensor
    _was_sparse: bool

    @staticmethod
    def __new__(
        cls, weight: torch.Tensor, norm: torch.Tensor, was_sparse: bool, **changes: Any
    ) -> "SpentGradient":
        dtype, device = changes.get("dtype") or weight.dtype, changes.get("device") or weight.device
        spent: SpentGradient = wrapper_tensor(cls, weight.shape, weight.stride(), dtype, device)
        spent._weight, spent._norm, spent._was_sparse = weakref.ref(weight), norm, was_sparse
        return spent

    def share_memory_(self) -> "SpentGradient":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal("a gradient cannot be saved or copied")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"SpentGradient({list(self.shape)}, norm {self._norm:.4g})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, (spent, *rest) = operator.overloadpacket, args
        if name is _aten._foreach_zero_:
            for gradient in spent:
                gradient.zero_()
            return None
        if name is _aten._foreach_norm:
            return [torch.linalg.vector_norm(gradient, *rest[:1]) for gradient in spent]
        if isinstance(spent, cls) and (weight := spent._weight()) is not None:
            if name in (_aten.detach, _aten.alias, _aten._to_copy):
                return cls(weight, spent._norm, spent._was_sparse, **kwargs or {})
            if name is _aten.zero_:
                zeros = torch.zeros_like(weight)
                weight.grad = zeros.to_sparse(1) if spent._was_sparse else zeros
                return spent
            if name in (_aten.linalg_vector_norm, _aten.norm) and rest in ([], [2]):
                return spent._norm.to(spent.device, kwargs.get("dtype", spent.dtype), copy=True)
            if name is _aten.mul_ and clipping_norm() == float("inf"):
                return spent
        if name in (_aten.add_, _aten.add):
            raise refusal("gradients cannot be accumulated, or added to")
        if name in (_aten.mul_, _aten.clamp_):
            raise refusal(
                "gradients cannot be clipped (for Trainer, set max_grad_norm=0) or scaled"
            )
        raise refusal(f"{name} cannot be given a gradient")


def refusal(consequence: str) -> SnugfitError:
    return SnugfitError(
        f"This optimizer updates each weight inside backward() and frees its gradient, so "
        f"{consequence}. To keep gradients until step(), give the optimizer in_backward=False."
    )
