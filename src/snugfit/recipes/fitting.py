"""Picks the most faithful optimizer with which a job needs no writes.

The budgets come from sizes alone, and not from times or the process's memory. So the same command
makes the same choice on any machine, and `plan` can show it.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit.memory.operands import tensors_in
from snugfit.optim.compact import is_worth_halving
from snugfit.plan.forecast import UPDATE_COPIES
from snugfit.recipes.job import Optimizer
from snugfit.recipes.models.base import Batch, Model, has_batch_norm
from snugfit.torch_internals import BelowAutograd, OperatorInfo
from snugfit.units import MIB, format_size, round_up

# What a step holds that is not tensors, once idle memory has left, and the budget's margins.
_FIXED_BYTES = 220 * MIB

# CUDA's context and kernels, on a GPU that shares the host's memory. No Jetson has confirmed it.
_CUDA_BYTES = 600 * MIB

# With most activations recomputed, a step holds so many of its largest, or this share of all.
# These are fitted to the planner's least rooms for convolutional networks and transformers.
_LARGEST_HELD, _SHARE_HELD = 4.4, 1 / 24

_BESIDE_GRADIENT_BYTES = 32 * MIB  # for making and using the largest

# A cheaper optimizer must save this share of the budget.
_MIN_SAVING = 0.05

# A fused AdamW is several times as fast, but cannot be tiled. So it leaves out larger weights.
MAX_FUSED_BYTES = 16 * MIB

Budgets = dict[Optimizer, int]  # in which each needs no writes, the most faithful first


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of the trained weights in float32, and of what a step holds beside them."""

    weight_bytes: int
    halved_bytes: int  # what bfloat16 would save
    largest_bytes: int
    largest_dense_bytes: int  # of the weights whose gradient is not just some rows
    activation_bytes: int


class Choice(NamedTuple):
    optimizer: Optimizer
    reason: str = ""  # for the user, if there was anything to choose


def measure(model: Model, sample: Batch, rows: int) -> Sizes:
    """`sample` has the longest item, and a batch has so many `rows`."""
    results, weights = _result_sizes(model, sample), model.trained_weights()
    held_bytes = max(_LARGEST_HELD * max(results), _SHARE_HELD * sum(results))
    by_rows = {table.weight for table in sparse_embeddings(model.network, alone=True)}
    return Sizes(
        weight_bytes=sum(4 * w.numel() for w in weights),
        halved_bytes=sum(2 * w.numel() for w in weights if is_worth_halving(w)),
        largest_bytes=max(4 * w.numel() for w in weights),
        largest_dense_bytes=max((4 * w.numel() for w in weights if w not in by_rows), default=0),
        activation_bytes=int(rows * held_bytes),
    )


def budgets_for(sizes: Sizes, *, keeps_gradients: bool, on_gpu: bool = False) -> Budgets:
    weight_bytes, activation_bytes = sizes.weight_bytes, sizes.activation_bytes
    is_fused = on_gpu or sizes.largest_bytes <= MAX_FUSED_BYTES
    unfused_bytes = 0 if is_fused else UPDATE_COPIES * sizes.largest_bytes
    # The largest gradient comes last, when the activations have gone.
    gradient_bytes = sizes.largest_bytes if on_gpu else sizes.largest_dense_bytes
    passing_bytes = max(activation_bytes, gradient_bytes + _BESIDE_GRADIENT_BYTES)
    factored_bytes = weight_bytes * (1 + keeps_gradients) + passing_bytes
    needs = {
        Optimizer.ADAMW: 4 * weight_bytes + max(activation_bytes, unfused_bytes),
        Optimizer.ADAFACTOR: factored_bytes,
        Optimizer.ADAFACTOR_BFLOAT16: factored_bytes - sizes.halved_bytes,
    }
    fixed_bytes = _FIXED_BYTES + _CUDA_BYTES * on_gpu
    return {one: round_up(fixed_bytes + size, 10 * MIB) for one, size in needs.items()}


def choose(budgets: Budgets, budget_bytes: float) -> Choice:
    enough_bytes = max(budget_bytes, min(budgets.values(), default=0) + _MIN_SAVING * budget_bytes)
    fitting = (one for one, size_bytes in budgets.items() if size_bytes <= enough_bytes)
    chosen = next(fitting, Optimizer.ADAMW)
    if chosen is Optimizer.ADAMW:
        return Choice(chosen)
    passed = itertools.takewhile(lambda one: one is not chosen, budgets)
    needs = " and ".join(f"{one.description} needs {format_size(budgets[one])}" for one in passed)
    return Choice(
        chosen,
        f"To train with no writes, by an estimate, {needs}. So {format_size(budget_bytes)} gets "
        f"{chosen.description}. --optimizer overrides that.",
    )


def default_rate(model: Model, optimizer: Optimizer) -> float:
    """With batch norm, Adafactor learns more slowly than AdamW at the same rate."""
    is_slowed = has_batch_norm(model.network) and optimizer is not Optimizer.ADAMW
    return model.learning_rate * (2 if is_slowed else 1)


def sparse_embeddings(network: nn.Module, *, alone: bool = False) -> list[nn.Embedding]:
    """The tables whose gradient can be just the rows that were used. Those `alone` are not tied."""
    uses = [weight for _, weight in network.named_parameters(remove_duplicate=False)]
    return [
        module
        for module in network.modules()
        if isinstance(module, nn.Embedding)
        and is_worth_halving(module.weight)
        and not module.scale_grad_by_freq
        and not (alone and sum(weight is module.weight for weight in uses) > 1)
    ]


def _result_sizes(model: Model, sample: Batch) -> list[int]:
    """Of a forward pass with dropout, which changes neither statistics nor the random state."""
    sizes: list[int] = []

    def note(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = info.run(*args, **kwargs)
        sizes.extend(tensor.nbytes for tensor in tensors_in(result) if not info.writes)
        return result

    modes = {module: module.training for module in model.network.modules()}
    try:
        for module in modes:
            module.training = not getattr(module, "track_running_stats", False)
        with torch.no_grad(), torch.random.fork_rng([]), BelowAutograd(note):
            model.run_body(sample)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return sizes
