"""What an optimizer's own `load_state_dict` lets pass, or changes."""

from collections.abc import Iterator
from typing import Any

import torch

# The running averages of torch's optimizers. Their other state, such as ASGD's weights, is exact.
MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "variance"),
}


def group_sizes(state: Any) -> list[int] | None:
    """None for a state that is not laid out as torch's own."""
    match state:
        case {"state": dict(), "param_groups": list(groups)}:
            return [len(g.get("params", ())) if isinstance(g, dict) else 0 for g in groups]
    return None


def lacking_setting(own: Any, saved: Any) -> str | None:
    """One that shows the saved state to be another optimizer's. A newer torch adds only flags."""
    for ours, theirs in zip(own["param_groups"], saved["param_groups"], strict=True):
        if isinstance(theirs, dict) and theirs.keys() - ours.keys():
            for key, value in ours.items():
                is_number = isinstance(value, int | float | tuple) and not isinstance(value, bool)
                if is_number and key not in theirs:
                    return str(key)
    return None


def slots(optimizer: torch.optim.Optimizer, saved: Any) -> Iterator[tuple[torch.Tensor, Any, Any]]:
    """The parameter, key and value of all that is saved for one. The groups' sizes must match."""
    for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(ours["params"], theirs["params"], strict=True):
            if isinstance(number, int) and isinstance(values := saved["state"].get(number), dict):
                yield from ((parameter, key, value) for key, value in values.items())


def undo_casts(optimizer: torch.optim.Optimizer, loaded: Any) -> None:
    """Loading gives all state its parameter's type, which rounds the fp32 state of a bf16 model."""
    if group_sizes(loaded) != [len(g["params"]) for g in getattr(optimizer, "param_groups", ())]:
        return
    for parameter, key, value in slots(optimizer, loaded):
        own = optimizer.state.get(parameter, {}).get(key)
        are_tensors = isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor)
        if are_tensors and own.dtype != value.dtype:
            optimizer.state[parameter][key] = value.to(own.device)
