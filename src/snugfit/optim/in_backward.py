"""Updates each weight as soon as its gradient is whole, and frees that gradient.

The result is that of the usual order, provided that one backward pass is followed by `step()` with
nothing changed in between. Everything else here is for noticing a loop that does otherwise.
"""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from snugfit.errors import OptionError, warn
from snugfit.optim.spent import SpentGradient, refusal
from snugfit.torch_internals import cpu_address, glimpse, is_ordinary

Group = dict[str, Any]

# Each weight has one hook, which serves the optimizer that has taken it last.
_OWNERS: Any = WeakIdKeyDictionary()


class InBackward(Optimizer):
    """Comes before an optimizer that treats each weight by itself.

    While `in_backward` is false, gradients are kept for `step()`, as torch's own optimizers do.
    """

    def __init__(self, *args: Any, in_backward: bool = True, **kwargs: Any) -> None:
        self.in_backward = in_backward
        self._begin_step()
        super().__init__(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group.get("differentiable"):
            raise OptionError("A differentiable update needs one of torch's own optimizers.")
        self._own(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates whatever the backward pass has not."""
        with torch.enable_grad():
            loss = closure() if closure else None
        updated, settings = self._updated, self._settings
        self._begin_step()
        if any(type(weight.grad) is not SpentGradient for weight in updated):
            raise refusal("a gradient cannot be discarded or replaced before step()")
        if any(_glimpse(weight) != seen for weight, seen in updated.items()):
            raise refusal("a weight cannot be changed between backward() and step()")
        if settings != [_settings_of(group) for group in self.param_groups[: len(settings)]]:
            raise refusal("the learning rate and other settings must be set before backward()")
        for group in self.param_groups:
            if left := [w for w in group["params"] if w.grad is not None and w not in updated]:
                with torch.no_grad():
                    self._update(group, left)
                self._own(group)  # such as those that were frozen at first
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._require_stepped()
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"in_backward": self.in_backward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` comes here too."""
        self._require_stepped()
        super().__setstate__(state)
        self._begin_step()
        for group in self.param_groups:
            self._own(group)

    def _update(self, group: Group, weights: list[torch.Tensor]) -> None:
        """The next class's own step on these alone, without the hooks that torch wraps it in."""
        part = object.__new__(type(self))
        vars(part).update(vars(self), param_groups=[group | {"params": weights}])
        inspect.unwrap(super().step.__func__)(part)  # type: ignore[attr-defined]

    def _update_one(self, group: Group, weight: torch.Tensor) -> torch.Tensor:
        """Returns its gradient's norm."""
        assert weight.grad is not None
        values = weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad
        norm: torch.Tensor = torch.linalg.vector_norm(values)
        if group.get("nesterov"):  # it may add to the gradient, which backward() may still need
            weight.grad = weight.grad.clone()
        self._update(group, [weight])
        return norm

    def _begin_step(self) -> None:
        vars(self).pop("_stop_watching", int)()
        self._updated: dict[torch.Tensor, object] = {}  # with a glimpse of each afterwards
        # As the step's first gradient has found them.
        self._groups: dict[torch.Tensor, Group] = {}
        self._settings: list[Group] = []

    def _begin_updates(self) -> None:
        """Weights that share their memory, or are listed twice, wait for `step()`."""
        listed = [(w, group) for group in self.param_groups for w in group["params"]]
        places = [_place_of(weight) for weight, _ in listed]
        counts = Counter(places)
        self._groups = dict(
            pair for pair, at in zip(listed, places, strict=True) if counts[at] == 1
        )
        self._settings = [_settings_of(group) for group in self.param_groups]
        hook = register_module_forward_pre_hook(partial(_before_forward, weakref.ref(self)))
        self._stop_watching = weakref.finalize(self, hook.remove)

    def _require_stepped(self) -> None:
        if vars(self).get("_updated"):
            self._begin_step()
            raise _stepless()

    def _own(self, group: Group) -> None:
        for weight in group["params"]:
            if weight.requires_grad and not is_lazy(weight) and weight.is_leaf:
                if weight not in _OWNERS:
                    weight.register_post_accumulate_grad_hook(_after_gradient)
                elif (owner := _OWNERS[weight]()) and owner is not self:
                    owner._require_stepped()
                _OWNERS[weight] = weakref.ref(self)

    def _take_gradient(self, weight: torch.Tensor) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.in_backward = False
            warn("Ranks add their gradients up after backward(), so updates wait for step().")
            return
        if weight in self._updated:
            self._require_stepped()
        if not self._settings:
            self._begin_updates()
        if group := self._groups.get(weight):
            is_sparse = weight.grad is not None and weight.grad.is_sparse
            with torch.no_grad():
                weight.grad = SpentGradient(weight, self._update_one(group, weight), is_sparse)
            # Fused kernels leave it. A node that has yet to read the old value must fail.
            torch.autograd.graph.increment_version(weight)
            self._updated[weight] = _glimpse(weight)


def has_optimizer(weight: torch.Tensor) -> bool:
    return weight in _OWNERS


def _place_of(weight: torch.Tensor) -> Hashable:
    """On a GPU a budget changes addresses, and an evicted weight has none."""
    if weight.is_cuda and is_ordinary(weight, "cuda"):
        return weight.untyped_storage(), weight.storage_offset()
    return cpu_address(weight) or id(weight)


def _glimpse(weight: torch.Tensor) -> object:
    """A compact weight has its values in another tensor."""
    return glimpse(getattr(weight, "stored", weight))


def _before_forward(optimizer: "weakref.ref[InBackward]", module: torch.nn.Module, _: Any) -> None:
    if (owner := optimizer()) and any(w in owner._updated for w in module.parameters(False)):
        owner._begin_step()
        raise refusal(
            "each backward() must be followed by step(). Gradients cannot be accumulated, and "
            f"{type(module).__name__} cannot run in between, with its new weights"
        )


def _after_gradient(weight: torch.Tensor) -> None:
    if (owner := _OWNERS[weight]()) and owner.in_backward and weight.grad is not None:
        owner._take_gradient(weight)


def _settings_of(group: Group) -> Group:
    """A scheduler changes a rate that is a tensor in place."""
    settings = (pair for pair in group.items() if pair[0] != "params")
    return {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in settings}


def _stepless() -> Exception:
    return refusal(
        "each backward() must be followed by step(). The last was not, and what it has updated, "
        "before any error, cannot be taken back"
    )
