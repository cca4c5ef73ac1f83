"""The CPU's fused attention, and its gradients. The device takes whole sequences, one at a time."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.jobs.job import Job, are_floats, empty_result, layout_of
from snugfit.compute.products import Digit, Matrix, Product, Softmax, Step

NAME = "_scaled_dot_product_flash_attention_for_cpu"

_MAX_SCORES = 2**22  # of one sequence. Unlike torch's kernel, the device has them all at once
_MAX_KEYS = 2**14  # a work-item loops over them all, and Mesa's llvmpipe ends a long loop early

_aten: Any = torch.ops.aten


def attention(*args: Any, **options: Any) -> Job | None:
    return _Forward(args[:3], *args[3:], **options) if _can_attend(*args, **options) else None


def attention_backward(*args: Any, **options: Any) -> Job | None:
    (gradient, *inputs, output, totals), settings = args[:6], args[6:]
    if not (_can_attend(*inputs, *settings, **options) and are_floats(gradient, output, totals)):
        return None
    fits = gradient.shape == output.shape == inputs[0].shape and totals.shape == output.shape[:3]
    return _Backward((*inputs, gradient, output, totals), *settings, **options) if fits else None


class _Attending(Job):
    """The heads that share their keys are one matrix of queries."""

    _PRODUCTS: int  # of a sequence
    _OUTPUTS: tuple[str, ...]

    def __init__(
        self,
        operands: Sequence[Tensor],
        dropout_p: float = 0.0,
        is_causal: bool = False,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> None:
        queries, keys = operands[:2]
        self._tensors, self._is_causal, self._given_scale = operands, is_causal, scale
        self._scale = queries.shape[3] ** -0.5 if scale is None else scale
        self._scores_shape = (*queries.shape[:3], keys.shape[2])
        self._mask = None if attn_mask is None else attn_mask.expand(self._scores_shape)
        self._groups = keys.shape[1]
        flops = 2 * self._PRODUCTS * queries.numel() * keys.shape[2]
        masks = [] if self._mask is None else [self._mask]
        super().__init__([*operands, *masks], queries.shape, flops, is_causal)
        # Results are put together once the device has finished.
        self.granule = 1
        self.launch_flops = flops // self.units
        self._orders: dict[str, list[int]] = {}  # of the dimensions, in torch's own results

    def _on_cpu(self, items: slice, places: slice = slice(None)) -> tuple[Tensor, ...]:
        """torch's results for these sequences, cut to these queries and keys."""
        mask = None if self._mask is None else self._mask[items, :, places, places]
        tensors = [tensor[items, :, places] for tensor in self._tensors]
        return self._kernel(tensors, 0.0, self._is_causal, attn_mask=mask, scale=self._given_scale)

    @abstractmethod
    def _kernel(self, tensors: list[Tensor], *args: Any, **options: Any) -> tuple[Tensor, ...]: ...

    def _allocate(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Laid out as in a tiny call of torch's, except that each sequence lies together."""
        tiny = self._on_cpu(slice(2), slice(2))
        for name, shape, like in zip(self._OUTPUTS, shapes, tiny, strict=True):
            self._orders[name] = sorted(range(like.dim()), key=like.stride, reverse=True)
            self._results[name] = empty_result(shape, sorted(self._orders[name], key=bool))
        return [self._results[name] for name in self._OUTPUTS]

    def _scratch(self, name: str) -> Matrix:
        scratch = self._results[name] = self._tensors[0].new_empty(1, *self._scores_shape[1:])
        return self._matrix(scratch, 1, 0)

    def _matrix(self, tensor: Tensor, count: int, item: int) -> Matrix:
        """One sequence, of the device's first so many. Its batches are the keys' heads."""
        layout = layout_of(tensor).first(count)
        _, heads, places, *columns = map(Digit, layout.shape, layout.strides)
        sharing = heads._replace(base=heads.base // self._groups)
        offset, batch_stride = item * layout.strides[0], sharing.base * heads.stride
        return Matrix(layout.memory, (sharing, places), tuple(columns), batch_stride, offset)

    def _product(self, left: Matrix, right: Matrix, result: Matrix, alpha: float = 1) -> Product:
        return Product(left, right, result, self._groups, alpha=alpha)

    def _scoring(self, count: int, item: int, scores: Matrix) -> Product:
        queries, keys = (self._matrix(tensor, count, item) for tensor in self._tensors[:2])
        mask = None if self._mask is None else self._matrix(self._mask, count, item)
        return replace(self._product(queries, keys, scores, self._scale), bias=mask)

    def _softmax(self, scores: Matrix, totals: Matrix, slopes: Matrix | None) -> Softmax:
        def unbatched(matrix: Matrix) -> Matrix:
            return replace(matrix, rows=(Digit(self._groups, matrix.batch_stride), *matrix.rows))

        causal_rows = self._scores_shape[2] * self._is_causal
        return Softmax(unbatched(scores), unbatched(totals), slopes, causal_rows)

    def run_rest(self, count: int) -> None:
        for name, part in zip(self._OUTPUTS, self._on_cpu(slice(count, None)), strict=True):
            self._results[f"rest of {name}"] = part

    def finish(self) -> tuple[Tensor, ...]:
        return tuple(map(self._joined, self._OUTPUTS))

    def _joined(self, name: str) -> Tensor:
        whole, order = self._results.pop(name), self._orders[name]
        if (rest := self._results.pop(f"rest of {name}", None)) is not None:
            whole[-len(rest) :].copy_(rest)
        return whole if order[0] == 0 else empty_result(whole.shape, order).copy_(whole)


class _Forward(_Attending):
    _PRODUCTS, _OUTPUTS = 2, ("output", "totals")

    def begin(self, count: int) -> list[Step]:
        queries, _, values = self._tensors
        tensors = values, *self._allocate([queries.shape, queries.shape[:3]])
        scores, steps = self._scratch("scores"), list[Step]()
        for item in range(count):
            own_values, output, totals = (self._matrix(t, count, item) for t in tensors)
            steps += (
                self._scoring(count, item, scores),
                self._softmax(scores, totals, None),
                self._product(scores, own_values.transposed, output),
            )
        return steps

    def _kernel(self, tensors: list[Tensor], *args: Any, **options: Any) -> tuple[Tensor, ...]:
        return tuple(getattr(_aten, NAME).default(*tensors, *args, **options))


class _Backward(_Attending):
    _PRODUCTS, _OUTPUTS = 5, ("queries", "keys", "values")

    def begin(self, count: int) -> list[Step]:
        results = self._allocate([tensor.shape for tensor in self._tensors[:3]])
        scores, slopes, steps = self._scratch("scores"), self._scratch("slopes"), list[Step]()
        for item in range(count):
            queries, keys, values, gradient, _, totals, for_queries, for_keys, for_values = (
                self._matrix(tensor, count, item) for tensor in (*self._tensors, *results)
            )
            steps += (
                self._scoring(count, item, scores),
                self._product(gradient, values, slopes),
                self._softmax(scores, totals, slopes),
                self._product(scores.transposed, gradient.transposed, for_values),
                self._product(slopes, keys.transposed, for_queries, self._scale),
                self._product(slopes.transposed, queries.transposed, for_keys, self._scale),
            )
        return steps

    def _kernel(self, tensors: list[Tensor], *args: Any, **options: Any) -> tuple[Tensor, ...]:
        kernel = getattr(_aten, f"{NAME}_backward").default
        return tuple(kernel(tensors[3], *tensors[:3], *tensors[4:], *args, **options))


def _can_attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> bool:
    if dropout_p or not are_floats(queries, keys, values) or (queries.dim(), keys.dim()) != (4, 4):
        return False
    if keys.shape != values.shape or queries.shape[::3] != keys.shape[::3]:
        return False
    scores_shape = (*queries.shape[:3], keys.shape[2])
    if queries.shape[1] % keys.shape[1] or math.prod(scores_shape[1:]) > _MAX_SCORES:
        return False
    if keys.shape[2] > _MAX_KEYS:
        return False
    if attn_mask is None:
        return True
    pairs = zip(attn_mask.shape[::-1], scores_shape[::-1], strict=False)
    return (
        attn_mask.dim() in (2, 4) and are_floats(attn_mask) and all(n in (1, m) for n, m in pairs)
    )
