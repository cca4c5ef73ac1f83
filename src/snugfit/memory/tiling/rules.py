"""How each kind of operator is tiled. Arguments are numbered as in torch's schemas."""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch

from snugfit.memory.tiling.cuts import Cut, Join, Rule, Work, even_bounds
from snugfit.memory.tiling.elementwise import elementwise
from snugfit.memory.tiling.overlap import is_dense
from snugfit.memory.tiling.recurrent import lstm, lstm_backward
from snugfit.torch_internals import OperatorInfo, operator_named

_SUM, _FIRST = Join.SUM, Join.FIRST
_NO_REDUCTION, _MEAN = 0, 1

# Batch norm writes in its input's layout, whichever layout the output has. An LSTM's tiles do not
# run the variant, so they would miss its errors.
_NO_OUT_VARIANT = ("native_batch_norm", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")

# By their names in the operator table.
_RULES: dict[str, Rule] = {rule.__name__: rule for rule in (elementwise, lstm, lstm_backward)}


def rule_for(info: OperatorInfo) -> Rule | None:
    if info.resizes and (not out_names(info) or info.name in _NO_OUT_VARIANT):
        return None
    if info.row.tiling:
        return _RULES[info.row.tiling]
    return elementwise if info.resizes and _has_elementwise_twin(info) else None


def out_names(info: OperatorInfo) -> list[str]:
    """The output arguments of an `out=` variant."""
    return [name for name, is_written in info.keywords if is_written]


@functools.cache
def _has_elementwise_twin(info: OperatorInfo) -> bool:
    """torch leaves its tag off many `out=` variants, so the overloads without `out` are asked."""
    twins = []
    for overload in getattr(torch.ops.aten, info.name).overloads():
        with contextlib.suppress(RuntimeError):  # TorchScript's overloads have no kernel
            twin = operator_named(f"aten::{info.name}.{overload}".removesuffix(".default"))
            is_alike = (twin.positional, len(twin.defaults)) == (
                info.positional,
                len(info.defaults),
            )
            twins += [twin] if is_alike and not twin.resizes else []
    return bool(twins) and all(rule_for(twin) is elementwise for twin in twins)


def _rule(rule: Rule) -> Rule:
    _RULES[rule.__name__.removeprefix("_")] = rule
    return rule


def _tensors(work: Work) -> list[int | str]:
    return [place for place, value in work.arguments.items() if isinstance(value, torch.Tensor)]


@_rule
def _softmax(work: Work) -> Any:
    places = _tensors(work)
    shape = work.arguments[0].shape
    along = work.arguments[len(places)] % len(shape)
    exact = along == len(shape) - 1  # along any other, vectors span the cut dimension
    others = [dim for dim in range(len(shape)) if dim != along]
    return work.across([Cut(shape[d], dict.fromkeys(places, d), [d], exact) for d in others])


def reducing_arguments(
    losses: torch.Tensor, counted: torch.Tensor, reduction: int
) -> tuple[Any, ...]:
    """For a loss over one class, which adds these losses up in the whole operator's order."""
    return -losses.unsqueeze(1), torch.where(counted, 0, -1), None, reduction, -1


@_rule
def _loss(work: Work) -> Any:
    targets, weights, reduction, ignored = (work.arguments[place] for place in range(1, 5))
    dims = range(targets.dim())
    cuts = [Cut(targets.shape[d], {0: d + bool(d), 1: d}, [d, _FIRST], exact=True) for d in dims]
    if reduction == _NO_REDUCTION:
        return work.across(cuts)
    # Each target's score is picked in tiles. torch then adds them up, in its own order.
    losses, _ = work.across(cuts, {3: _NO_REDUCTION})
    counted = targets != ignored
    if weights is None:
        return work.run(work.name, *reducing_arguments(losses, counted, reduction))
    work.give_up_exactness()
    total_weight = weights[targets[counted]].sum()
    return losses.sum() / (total_weight if reduction == _MEAN else 1), total_weight


@_rule
def _loss_backward(work: Work) -> Any:
    shape = work.arguments[2].shape
    dims = range(len(shape))
    return work.across(
        [Cut(shape[d], {0: d, 1: d + bool(d), 2: d}, [d + bool(d)], exact=True) for d in dims]
    )


@_rule
def _batch_norm(work: Work) -> Any:
    """By channel. Each is summed on its own only if every operand has the default layout."""
    tensors = {place: work.arguments[place] for place in _tensors(work)}
    images = [tensor for tensor in tensors.values() if tensor.dim() > 1]
    exact = all(t.is_contiguous() for t in tensors.values()) and math.prod(images[0].shape[2:]) > 1
    inputs = {place: int(tensor.dim() > 1) for place, tensor in tensors.items()}
    return work.across([Cut(images[0].shape[1], inputs, [1, 0, 0], exact)])


@_rule
def _layer_norm(work: Work) -> Any:
    rows = work.arguments[0].shape[: -len(work.arguments[1])]
    return work.across([Cut(n, {0: d}, [d, d, d], exact=True) for d, n in enumerate(rows)])


@_rule
def _layer_norm_backward(work: Work) -> Any:
    rows = work.arguments[1].shape[: -len(work.arguments[2])]
    exact = not any(work.arguments[7][1:])
    return work.across(
        [Cut(n, dict.fromkeys((0, 1, 3, 4), d), [d, _SUM, _SUM], exact) for d, n in enumerate(rows)]
    )


@_rule
def _group_norm(work: Work) -> Any:
    exact = work.arguments[0].is_contiguous()  # in other layouts the threads share each sum
    return work.across([Cut(work.arguments[3], {0: 0}, [0, 0, 0], exact, lambda a, b: {3: b - a})])


@_rule
def _group_norm_backward(work: Work) -> Any:
    inputs: dict[int | str, int] = dict.fromkeys(range(4), 0)
    cut = Cut(work.arguments[5], inputs, [0, _SUM, _SUM], False, lambda a, b: {5: b - a})
    return work.across([cut])


@_rule
def _product(work: Work) -> Any:
    """A library may sum in another order for another shape, so no cut is exact."""
    *bias, left, right = _tensors(work)
    (*batch, rows, inner), columns = work.arguments[left].shape, work.arguments[right].shape[-1]

    def bias_once(start: int, stop: int) -> dict[int | str, Any]:
        return {"beta": 0} if bias and start else {}

    along = functools.partial(Cut, exact=False, broadcasts=True)
    cuts = [
        *(along(n, dict.fromkeys((*bias, left, right), -3), [0]) for n in batch),
        along(rows, dict.fromkeys((*bias, left), -2), [-2]),
        along(columns, dict.fromkeys((*bias, right), -1), [-1]),
        Cut(inner, {left: -1, right: -2}, [_SUM], False, bias_once),
    ]
    return work.across(cuts)


@_rule
def _convolution(work: Work) -> Any:
    images, weight, transposed, groups = (work.arguments[place] for place in (0, 1, 6, 8))
    outer, inner = (1, 0) if transposed else (0, 1)
    cuts = [Cut(images.shape[0], {0: 0}, [0], False)]
    if groups == 1:
        cuts += [
            Cut(weight.shape[outer], {1: outer, 2: 0}, [1], False),
            Cut(
                images.shape[1],
                {0: 1, 1: inner},
                [_SUM],
                False,
                lambda a, _: {2: None} if a else {},
            ),
        ]
    elif groups == images.shape[1] == weight.shape[0] and weight.shape[1] == 1:
        cuts.append(Cut(groups, {0: 1, 1: 0, 2: 0}, [1], False, lambda a, b: {8: b - a}))
    return work.across(cuts)


@_rule
def _convolution_backward(work: Work) -> Any:
    images, weight, transposed, groups = (work.arguments[place] for place in (1, 2, 7, 9))
    outer, inner = (1, 0) if transposed else (0, 1)
    cuts = [Cut(images.shape[0], {0: 0, 1: 0}, [0, _SUM, _SUM], False)]
    if groups == 1:
        outputs: list[int | Join] = [_SUM, outer, 0]
        cuts += [
            Cut(weight.shape[outer], {0: 1, 2: outer}, outputs, False, lambda a, b: {3: [b - a]}),
            Cut(images.shape[1], {1: 1, 2: inner}, [1, inner, _FIRST], False),
        ]
    elif groups == images.shape[1] == weight.shape[0] and weight.shape[1] == 1:
        cuts.append(
            Cut(groups, {0: 1, 1: 1, 2: 0}, [1, 0, 0], False, lambda a, b: {3: [b - a], 9: b - a})
        )
    return work.across(cuts)


@_rule
def _pooling(work: Work) -> Any:
    """Each plane is pooled on its own. With channels last, averages are vectorized by plane."""
    planes = work.arguments[0].shape[: -3 if "3d" in work.name else -2]
    places = _tensors(work)

    def is_exact(dim: int) -> bool:
        return "max" in work.name or all(work.arguments[p].stride(dim) != 1 for p in places)

    # Without a batch, a volume with gaps gives the default layout. Its gathered tiles would not.
    first = work.arguments[0]
    is_plain = "3d" in work.name and len(planes) == 1 and not is_dense(first)
    along = functools.partial(Cut, layout=first.new_empty(()) if is_plain else None)
    return work.across(
        [along(n, dict.fromkeys(places, d), [d, d], is_exact(d)) for d, n in enumerate(planes)]
    )


@_rule
def _attention(work: Work) -> Any:
    places = _tensors(work)
    tensors = [work.arguments[place] for place in places if isinstance(place, int)]
    dims = [d for d in (0, 1) if len({tensor.shape[d] for tensor in tensors}) == 1]
    inputs = {d: dict.fromkeys(places, d) | {"attn_mask": d - 4} for d in dims}
    return work.across(
        [Cut(tensors[0].shape[d], inputs[d], [d] * 3, False, broadcasts=True) for d in dims]
    )


@_rule
def _reduction(work: Work) -> Any:
    """Tiles are reduced on their own, and their results then together."""
    tensor, dtype = work.arguments[0], work.arguments.get("dtype")
    is_norm = work.name == "linalg_vector_norm"
    dims, keep = (work.arguments.get(place + is_norm) for place in (1, 2))
    dims = [dim % tensor.dim() for dim in dims or range(tensor.dim())]
    name = "linalg_vector_norm" if is_norm else "sum.dim_IntList"
    order = [work.arguments[1]] if is_norm else []

    final_dtype = dtype or tensor.dtype
    if is_narrow := final_dtype in (torch.float16, torch.bfloat16):  # a tile's sum could overflow
        dtype = torch.float32

    along = max(range(tensor.dim()), key=lambda d: (tensor.shape[d] - 1) * tensor.stride(d))
    parts = [
        work.run(name, tensor.narrow(along, start, stop - start), *order, dims, True, dtype=dtype)
        for start, stop in itertools.pairwise(even_bounds(tensor.shape[along], work.tiles))
    ]
    work.give_up_exactness()
    result = work.run("cat", parts, along)
    if along in dims:  # counts of non-zeros, which are the norm of order 0, are added
        result = work.run(name, result, *(power or 1 for power in order), [along], True)
        result = result.to(parts[0].dtype)
    if work.name == "mean":
        result = result / math.prod(tensor.shape[dim] for dim in dims)
    result = result.to(final_dtype) if is_narrow else result
    return result if keep else result.squeeze(dims)


@_rule
def _embedding(work: Work) -> Any:
    table, indexes = work.arguments[0], work.arguments[1]
    if indexes.numel() and not 0 <= indexes.min() <= indexes.max() < len(table):
        raise IndexError("index out of range in self")
    shape, indexes = (*indexes.shape, table.shape[1]), indexes.reshape(-1)
    result = work.run("new_empty", table, [len(indexes), table.shape[1]])
    for start, stop in itertools.pairwise(even_bounds(len(table), work.tiles)):
        inside = (start <= indexes) & (indexes < stop)
        if inside.any():
            rows = work.run("index_select", table[start:stop], 0, indexes[inside] - start)
            work.run("index_put_", result, [inside], rows)
    return result.view(shape)


@_rule
def _embedding_backward(work: Work) -> Any:
    """Each row of the table adds up its own gradients, in the whole operator's order."""
    gradient, indexes, rows, padding, scaled = (work.arguments[place] for place in range(5))
    gradient, indexes = gradient.reshape(-1, gradient.shape[-1]), indexes.reshape(-1)
    result = work.unbacked([rows, gradient.shape[-1]], gradient.new_empty(()))
    for start, stop in itertools.pairwise(even_bounds(rows, work.tiles)):
        inside = (start <= indexes) & (indexes < stop)
        own = work.run("index.Tensor", gradient, [inside]), indexes[inside] - start, stop - start
        tile = work.run(work.name, *own, padding - start if start <= padding < stop else -1, scaled)
        work.run("copy_", result[start:stop], tile)
    return result
