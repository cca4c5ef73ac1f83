"""Every tiling rule against the whole operator: the same errors, layouts and, if claimed, bits."""

import collections
import os
import warnings

import pytest
import torch

import snugfit
from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.memory.operands import tensors_in
from snugfit.memory.tiling.elementwise import elementwise
from snugfit.memory.tiling.rules import rule_for
from snugfit.torch_internals import bare_kernels
from support.budgets import digest
from support.tiling_cases import Maker, arguments_for, checks_shapes, kernels_with_rules, spoil

# A longer search: SWEEP=20 pytest tests/memory/test_tiling_rules.py
ROUNDS = int(os.environ.get("SWEEP", "1"))

RUNTIME_ERRORS = {RuntimeError, NotImplementedError}  # a call with two faults may get either


def call_for(name, seed):
    make = Maker(f"{name} {seed}")
    torch.set_num_threads(make.threads)
    args, kwargs = arguments_for(name, make)
    is_spoilt = make.chance(0.15) and checks_shapes(name)
    return spoil(args, make) if is_spoilt else args, kwargs, make.pick(2, 3, 5)


def outcome(info, run, args, kwargs):
    """The error, or else the results and the operands, which may have been written."""
    args = args[:-1] if info.row.scratch else args
    try:
        return tensors_in(run()) + tensors_in([*args, *kwargs.values()])
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return error


def layout(tensor):
    strides = [tensor.stride(dim) for dim, size in enumerate(tensor.shape) if size > 1]
    return tensor.dtype, tensor.shape, strides if tensor.numel() else None


def is_close(actual, expected):
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    share = 0.1 if expected.element_size() == 2 else 1e-3
    scale = max(expected.nan_to_num(0, 0, 0).abs().median().item(), 1)
    return torch.allclose(actual, expected, share, share * scale, equal_nan=True)


def compare(tiler, name, info, seed):
    """What became of one call, and the fault if there is one."""
    try:
        args, kwargs, tiles = call_for(name, seed)
    except RuntimeError:  # there is no forward pass for this type
        return "not made", None
    expected = outcome(info, lambda: info.run(*args, **kwargs), args, kwargs)
    args, kwargs, tiles = call_for(name, seed)
    tiler.exact = True
    try:
        actual = outcome(
            info, lambda: tiler.run_in_tiles(info, args, kwargs, tiles * 2**28, 2**30), args, kwargs
        )
    except CoreOutOfMemory:
        return "out of memory", None
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        is_same = type(actual) is type(expected) or {type(actual), type(expected)} == RUNTIME_ERRORS
        return "error", None if is_same else f"{actual!r:.150}, not {expected!r:.150}"
    # Only later bits can depend on the layout of a gradient. A view of a result could fail.
    with_strides = tiler.exact or "backward" not in name
    ours, theirs = ([layout(t)[: 2 + with_strides] for t in ts] for ts in (actual, expected))
    if ours != theirs:
        return "layout", f"{ours}, not {theirs}"
    if "empty" in name:
        return "exact", None
    if tiler.exact:
        return "exact", None if digest(*actual) == digest(*expected) else "other bits"
    return "close", None if all(map(is_close, actual, expected)) else "other values"


@pytest.mark.parametrize("family", ["element-wise", "in place", "out=", "others", "others, out="])
def test_tiles_do_what_the_whole_operator_does(family):
    def family_of(info):
        if rule_for(info) is not elementwise:
            return "others, out=" if info.resizes else "others"
        if info.resizes:
            return "out="
        return "in place" if any(written for _, written in info.positional) else "element-wise"

    warnings.simplefilter("ignore")
    kernels = {name: k for name, k in kernels_with_rules().items() if family_of(k) == family}
    seeds = range(ROUNDS * {"others": 80, "others, out=": 40, "out=": 5}.get(family, 8))
    faults, endings, tiled = [], collections.Counter(), set()
    with snugfit.Runtime() as runtime, bare_kernels():
        for name, info in kernels.items():
            for seed in seeds:
                ending, fault = compare(runtime._manager.tiler, name, info, seed)
                endings[ending] += 1
                if ending in ("exact", "close"):
                    tiled.add(name)
                if fault:
                    faults.append(f"{name} {seed}: {fault}")
    assert not faults, "\n".join(faults)
    assert len(tiled) > 0.8 * len(kernels)
    assert endings["exact"] > endings["out of memory"]
    assert min(endings["error"], endings["close"]) > 20
