"""What a tracer notes of each operator that it has run, so that it can be replayed."""

from typing import Any, NamedTuple

import torch

from snugfit.memory.operands import tensors_in
from snugfit.memory.recompute.calls import Call, produced
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.torch_internals import OperatorInfo, saved_self


class Run(NamedTuple):
    result: Any
    blocks: list[int]  # as in `Event`
    created: dict[int, int]  # blocks, by their backend's key
    replayable: bool = False
    call: Call | None = None  # if it goes on the tape


def follow(
    info: OperatorInfo, args: tuple[Any, ...], run: Run, index: int, saved: SavedTensors, tape: Tape
) -> tuple[int, ...]:
    """Notes what autograd has saved. Returns the blocks that a replay would give again."""
    returned = tensors_in(run.result)
    node = returned[0].grad_fn if returned and torch.is_grad_enabled() else None
    saved.created |= run.created
    results = {}
    if run.replayable:
        copies_self = node and run.created and returned[0] is args[0]
        original = saved_self(node) if copies_self else None
        made = produced(info, args, run.result, original)
        results = saved.blocks_of(made, run.blocks)
        if run.call and results:
            run.call.keeps_original = original is not None
            tape.end_call(run.call, index, made, results)
    if node:
        saved.note(node, index)
    return tuple(results.values())
