"""The ways in which a model and its optimizer are copied, to go on from there."""

import copy
import io

import torch

import snugfit


def copy_by(way, model, optimizer, start, folder):
    """`start` makes a new pair, for the ways that load into one."""
    if way == "deepcopy":
        return copy.deepcopy((model, optimizer))
    if way == "pickle":
        torch.save((model, optimizer), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    other = start()
    if way == "state_dict":
        other[0].load_state_dict(model.state_dict())
        other[1].load_state_dict(optimizer.state_dict())
    else:
        with snugfit.Snapshots(folder) as snapshots:
            snapshots.save(1, {"all": [model, optimizer]})
            snapshots.restore({"all": [*other]})
    return other
