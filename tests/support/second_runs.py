"""Runs every operator again, from the tape and in tiles, and notes where the results differ."""

import collections

import torch

from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.memory.operands import are_ordinary
from snugfit.memory.recompute.calls import Call, produced
from snugfit.memory.tiling.rules import rule_for
from snugfit.torch_internals import bare_kernels
from support.budgets import digest

MAX_SHAPES = 20  # for each operator


class SecondRuns:
    """A handler for the interceptor. Its operands must be small."""

    def __init__(self, tiler):
        self.tried = collections.defaultdict(set)
        self.wrong = set()
        self._tiler = tiler
        self._seen = collections.defaultdict(set)

    def __call__(self, info, args, kwargs):
        ways = [self._recomputed] * info.is_recomputable("cpu") + [self._tiled] * bool(
            rule_for(info)
        )
        if not ways or "empty" in info.name or not are_ordinary((*args, *kwargs.values())):
            return info.run(*args, **kwargs)
        shapes = str([getattr(argument, "shape", argument) for argument in args])
        seen = self._seen[info]
        if shapes in seen or len(seen) >= MAX_SHAPES:
            return info.run(*args, **kwargs)
        seen.add(shapes)
        call = Call(info, args, kwargs, {}, 0)
        result = call.run_first(args, kwargs)
        with bare_kernels():
            for way in ways:
                try:
                    same = way(call, produced(info, args, result))
                except CoreOutOfMemory:  # there is nothing to cut
                    continue
                except Exception as error:
                    self.wrong.add((way.__name__, info.name, repr(error)[:200]))
                    continue
                self.tried[way.__name__].add(info.name)
                if not same:
                    self.wrong.add((way.__name__, info.name, shapes))
        return result

    def _recomputed(self, call, expected):
        actual = [
            *call.run_again({}, lambda info, args, kwargs: info.run(*args, **kwargs)).values()
        ]
        return digest(*actual) == digest(*expected) and layouts(actual) == layouts(expected)

    def _tiled(self, call, expected):
        def run(info, args, kwargs):
            if info.shape_only:  # a recomputation passes a tensor that has only its layout
                args = torch.empty_like(args[0], device="cpu"), *args[1:]
            return self._tiler.run_in_tiles(info, args, kwargs, 3 * 2**28, 2**30)

        self._tiler.exact = True
        actual = [*call.run_again({}, run).values()]
        if [(t.dtype, t.shape) for t in actual] != [(t.dtype, t.shape) for t in expected]:
            return False
        if self._tiler.exact:
            return digest(*actual) == digest(*expected)
        return all(
            torch.allclose(a, b, 1e-3, 1e-2, equal_nan=True)
            for a, b in zip(actual, expected, strict=True)
        )


def layouts(tensors):
    return [(t.dtype, t.shape, t.stride()) for t in tensors if t.numel()]
