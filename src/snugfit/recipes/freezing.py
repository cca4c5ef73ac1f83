"""Keeps the start of a network fixed, and runs either side of the cut by itself.

Nothing here knows an architecture. A forward pass shows the order of the modules, and the cut is
the input of the first one that is trained.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit.errors import OptionError
from snugfit.recipes.models.base import Batch, Model


class _Reached(Exception):
    """Ends a forward pass at the cut."""


class _StandIn(NamedTuple):
    """For a frozen block. Where its output had its input's shape, that holds for any batch."""

    input_shape: torch.Size | None
    output: Any

    def answer(self, like: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return _zeros(self.output, like, {self.input_shape: _first_shape(args)})


class FrozenPart:
    def __init__(self, model: Model, sample: Batch, trained_blocks: int) -> None:
        self._model, network = model, model.network.eval()
        events, self._stand_ins = _observe(model, sample, _blocks(network.base_model))
        starts = [module for module, has_ended in events if not has_ended]
        blocks = [module for module in dict.fromkeys(starts) if module in self._stand_ins]
        if trained_blocks > len(blocks):
            raise OptionError(
                f"--train-blocks is {trained_blocks}, but the model has {len(blocks)} blocks."
            )
        self.cut = blocks[-trained_blocks] if trained_blocks else _head(model, starts, blocks)
        before = events[: events.index((self.cut, False))]
        self.modules = {module for module, has_ended in before if has_ended}
        for module, _ in before:
            for parameter in module.parameters(recurse=module in self.modules):
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise OptionError("--freeze leaves nothing to train here. Add --train-blocks N.")
        self.name: str = next(n for n, module in network.named_modules() if module is self.cut)
        model.starting_from = self._starting_from

    def hold_still(self) -> None:
        """Call it after `train()`. The frozen part draws no dropout, and keeps its statistics."""
        for module in self.modules:
            module.eval()

    def features(self, batch: Batch) -> torch.Tensor:
        """Runs the frozen part alone."""

        def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            reached.append(args[0] if args else next(iter(kwargs.values())))
            raise _Reached

        reached: list[torch.Tensor] = []
        hook = self.cut.register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
        with hook, torch.no_grad(), contextlib.suppress(_Reached):
            self._model.logits(batch)
        return reached.pop()

    @contextlib.contextmanager
    def _starting_from(self, features: torch.Tensor) -> Iterator[None]:
        """The model's own code still runs, and makes the masks. Its frozen blocks do no work."""

        def replace(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if args:
                return (features, *args[1:]), kwargs
            return args, kwargs | {next(iter(kwargs)): features}

        with contextlib.ExitStack() as stack:
            for block, stand_in in self._stand_ins.items():
                if block in self.modules:
                    vars(block)["forward"] = functools.partial(stand_in.answer, features)
                    stack.callback(vars(block).pop, "forward")
            hook = self.cut.register_forward_pre_hook(replace, with_kwargs=True, prepend=True)
            stack.enter_context(hook)
            yield


def _blocks(parent: nn.Module) -> list[nn.Module]:
    """The repeated parts: a transformer's layers, or the residual blocks in a network's stages."""
    found: list[nn.Module] = []
    lists = nn.ModuleList, nn.Sequential
    for child in parent.children():
        is_group = isinstance(child, lists) or "Stage" in type(child).__name__
        has_parts = any(True for part in child.children() for _ in part.parameters())
        is_block = isinstance(parent, lists) and has_parts and not is_group
        found += [child] if is_block else _blocks(child)
    return found


def _observe(
    model: Model, sample: Batch, blocks: list[nn.Module]
) -> tuple[list[tuple[nn.Module, bool]], dict[nn.Module, _StandIn]]:
    """When each module starts and ends, and a stand-in for each block."""
    events: list[tuple[nn.Module, bool]] = []
    stand_ins: dict[nn.Module, _StandIn] = {}

    def ended(module: nn.Module, args: Any, output: Any) -> None:
        events.append((module, True))
        if module in blocks:
            stand_ins[module] = _StandIn(_first_shape(args), _zeros(output, None, {}))

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.network.modules():
            stack.enter_context(
                module.register_forward_pre_hook(lambda m, _: events.append((m, False)))
            )
            stack.enter_context(module.register_forward_hook(ended))
        model.logits(sample)
    return events, stand_ins


def _head(model: Model, starts: list[nn.Module], blocks: list[nn.Module]) -> nn.Module:
    """The first module with weights that comes after the blocks, and is new or no backbone."""
    network = model.network
    backbone = set(network.base_model.modules())
    fresh = {p for name, p in network.named_parameters() if name in model.fresh_keys}
    inside_blocks = {module for block in blocks for module in block.modules()}
    weighted = [module for module in starts if list(module.parameters(recurse=False))]
    after_blocks = list(itertools.takewhile(lambda m: m not in inside_blocks, weighted[::-1]))
    for module in reversed(after_blocks):
        if module not in backbone or fresh.intersection(module.parameters(recurse=False)):
            return module
    return weighted[-1]


def _first_shape(args: tuple[Any, ...]) -> torch.Size | None:
    return args[0].shape if args and isinstance(args[0], torch.Tensor) else None


def _zeros(output: Any, like: torch.Tensor | None, new_shapes: dict[Any, Any]) -> Any:
    """Of the same shapes, or their replacements. They take no memory."""
    if isinstance(output, torch.Tensor):
        shape = new_shapes.get(output.shape) or output.shape
        return (output if like is None else like).new_zeros(()).expand(shape)
    if type(output) in (tuple, list):
        return type(output)(_zeros(part, like, new_shapes) for part in output)
    return output
