"""What the program's optimizers hold, and the one that would need no writes in their place."""

import dataclasses

import torch
from torch.optim import Optimizer

from snugfit.plan.forecast import updated_in_backward
from snugfit.plan.planner import Planner
from snugfit.plan.records import TracedStep

# `snugfit.optim` has these too.
_WITH_TWINS = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD


class OptimizerLoad:
    """Of the largest optimizer. It keeps none alive."""

    def __init__(self) -> None:
        self._kind: type[Optimizer] | None = None
        self._state_bytes = self._weight_bytes = 0
        self._is_in_backward = False
        self._counted: dict[int, int] = {}  # by `id`: the weights that had a state

    def note(self, optimizer: Optimizer) -> None:
        """After its step."""
        if self._counted.get(id(optimizer)) == len(optimizer.state):
            return
        self._counted[id(optimizer)] = len(optimizer.state)
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        weight_bytes = sum(_size_bytes(weight) for weight in weights if weight.requires_grad)
        if weight_bytes >= self._weight_bytes:
            self._kind, self._weight_bytes = type(optimizer), weight_bytes
            self._is_in_backward = getattr(optimizer, "in_backward", False)
            states = (state for state in optimizer.state.values() if isinstance(state, dict))
            self._state_bytes = sum(_size_bytes(v) for state in states for v in state.values())

    def remedy(self, step: TracedStep) -> str:
        """The change with which this step would need no writes, as a clause. It is slow to find."""
        if not self._kind:
            return ""
        name, trace = self._kind.__name__, step.recording.to_trace()[0]
        unwriting = dataclasses.replace(step.machine, allowed_bytes_per_second=0)
        early = updated_in_backward(trace)
        excess_bytes = Planner(early or trace).min_room_bytes(unwriting) - unwriting.room_bytes
        if early and excess_bytes <= 0 and self._kind in _WITH_TWINS:
            return f"use snugfit.optim.{name} in place of torch.optim.{name}, which keeps the bits"
        if 0 < self._state_bytes >= excess_bytes:
            options = "" if early or self._is_in_backward else ", in_backward=False"
            return (
                f"use snugfit.optim.Adafactor(model.parameters(), lr{options}) in place of {name}"
            )
        return ""


def _size_bytes(value: object) -> int:
    return value.nbytes if isinstance(value, torch.Tensor) and not value.is_sparse else 0
