"""A Lightning checkpoint as a snapshot. Reading one needs no Lightning.

Its tensors are taken out, wherever a module or a callback has put them. The rest may hold any
object, as hyperparameters do, so it is pickled as Lightning would, and saved as bytes.
"""

import copy
import functools
import io
import operator
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from snugfit.integrations.frameworks.packing import load_part, packed, save_plain
from snugfit.integrations.frameworks.pointers import LIGHTNING, Pointer, write_pointer
from snugfit.snapshots.capture import tensor_problem
from snugfit.snapshots.tree import Keys, children


def save_packed(checkpoint: dict[str, Any], path: Path) -> None:
    tensors: dict[Keys, torch.Tensor] = {}
    torch.save(_without_tensors(checkpoint, (), tensors), rest := io.BytesIO())
    part = {"tensors": tensors, "rest": rest.getvalue()}
    with packed(path.parent, {LIGHTNING: part}) as pointers:
        if pointers:
            write_pointer(path, pointers[LIGHTNING])
        else:
            save_plain(checkpoint, path)


def load_packed(path: Path, pointer: Pointer, weights_only: bool | None) -> Any:
    part = load_part(path, pointer)
    checkpoint = torch.load(io.BytesIO(part["rest"]), map_location="cpu", weights_only=weights_only)
    for (*keys, last), tensor in part["tensors"].items():
        functools.reduce(operator.getitem, keys, checkpoint)[last] = tensor
    return checkpoint


def _without_tensors(value: Any, keys: Keys, tensors: dict[Keys, torch.Tensor]) -> Any:
    """A copy that has None for each tensor, which goes into `tensors` under its keys."""
    if type(value) is torch.Tensor and not (value.requires_grad or tensor_problem(value)):
        tensors[keys] = value
        return None
    if type(value) not in (dict, OrderedDict, list):
        return value
    rest = copy.copy(value)  # with the `_metadata` of a module's state
    for key, item in children(value):
        if type(key) in (str, int):
            rest[key] = _without_tensors(item, (*keys, key), tensors)
    return rest
