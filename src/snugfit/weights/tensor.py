"""A parameter that looks like float32, and stays in its file for as long as it is only read."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from snugfit.torch_internals import (
    ADDRESS_GIVERS,
    Facade,
    argument_roles,
    is_view,
    resumed,
    without_overrides,
    wrapper_tensor,
)
from snugfit.units import round_up
from snugfit.weights.matrix import PIECE_VALUES, LowRank, Matrix
from snugfit.weights.precision import Precision

_aten: Any = torch.ops.aten
_VIEWS = _aten.slice.Tensor, _aten.t.default, _aten.transpose.int, _aten.permute.default


@dataclass
class _Content:
    """What a weight shares with its aliases."""

    held: Matrix | torch.Tensor
    precision: Precision


class _View(NamedTuple):
    """The views that need no memory: some rows of a matrix, and their transpose."""

    rows: slice = slice(None)
    is_turned: bool = False

    def of(self, values: Any) -> Any:
        values = values if self.rows == slice(None) else values[self.rows]
        return values.T if self.is_turned else values


class FrozenWeight(Facade):
    """Linear layers and embeddings work on its file. Any other operator gets a decoded copy.

    A write, an address or an unusual view needs real memory. From then on the weight is *widened*:
    it holds float32 values, and behaves as any tensor. One that is to learn becomes a parameter.
    """

    _content: _Content
    _view: _View

    @staticmethod
    def __new__(cls, content: _Content, view: _View) -> "FrozenWeight":
        rows, *rest = content.held.shape
        shape, strides = (len(range(rows)[view.rows]), *rest), None
        if view.is_turned:
            shape, strides = shape[::-1], (1, shape[1])
        weight: FrozenWeight = wrapper_tensor(cls, shape, strides, device=content.held.device)
        weight._content, weight._view = content, view
        return weight

    @property
    def precision(self) -> Precision:
        return self._content.precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        self._content.precision = precision

    def behind(self) -> torch.Tensor | None:
        return None if isinstance(held := self._content.held, Matrix) else held

    def take_memory(self) -> None:
        if isinstance(held := self._content.held, Matrix):
            with torch.inference_mode(False):
                self._content.held = held.decode().to(held.device)

    def merge(self, adapter: LowRank) -> None:
        """Adds an adapter's product, and still stays in its file."""
        assert isinstance(self._content.held, Matrix)
        self._content.held = self._content.held.merged(adapter)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, FrozenWeight) and value.device != self.device:
            moved = FrozenWeight(value._content, value._view)
            vars(moved).update(vars(self) | vars(moved))
            torch.utils.swap_tensors(self, moved)
            if matrix := matrix_of(self):
                _ = matrix.slabs  # now, so that a first step is like the rest
        elif isinstance(value, FrozenWeight) and value.shape == self.shape:
            self._content, self._view = value._content, value._view
        else:
            self._become(value, self.requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and isinstance(self, torch.nn.Parameter):
            self._become(self, requires_grad=True)
        else:
            super().__setattr__(name, value)

    def _become(self, value: torch.Tensor, requires_grad: bool) -> None:
        """A plain parameter takes its place in every module, so it stays tied."""
        plain = torch.nn.Parameter(_values_of(value, widens=True).detach(), requires_grad)
        torch.utils.swap_tensors(self, plain)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | vars(copy))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _values_of(self, widens=False)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        held = self._content.held
        stored = held.encoding.name if isinstance(held, Matrix) else "memory"
        return f"FrozenWeight({list(self.shape)}, in {stored})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with without_overrides():
            special = _FUNCTIONS.get(function)
            result = special(*args, **kwargs or {}) if special else None
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (view := _view_after(operator, *args)) is not None:
            return FrozenWeight(args[0]._content, view)
        if (device := _device_of_copy(operator, args[0], kwargs or {})) and (
            matrix := _stored(args[0])
        ):
            return frozen(matrix.to(device), args[0].precision)
        roles = list(argument_roles(operator))
        given = dict(zip((name for name, *_ in roles), args, strict=False)) | (kwargs or {})
        # A GPU's gate has seen any other operator already. It sees a view only from here.
        with resumed() if is_view(operator) else contextlib.nullcontext():
            plain = {n: _values_of(given[n], widens=alias) for n, alias, _ in roles if n in given}
            values = list(plain.values())
            result = operator(*values[: len(args)], **{name: plain[name] for name in kwargs or ()})
        written = (name for name, _, is_written in roles if is_written and name in given)
        return next((given[name] for name in written if plain[name] is result), result)


def frozen(matrix: Matrix, precision: Precision) -> FrozenWeight:
    return FrozenWeight(_Content(matrix, precision), _View())


def matrix_of(weight: object) -> Matrix | None:
    """If it is a frozen weight that is still in its file, and needs no gradient."""
    if not isinstance(weight, FrozenWeight) or (weight.requires_grad and torch.is_grad_enabled()):
        return None
    return None if weight._view.is_turned else _stored(weight)


def pieces_of(weight: torch.Tensor, unit_rows: int = 1) -> Iterator[torch.Tensor]:
    """The values of any weight in order, a multiple of so many rows at a time."""
    if matrix := matrix_of(weight.detach()):
        return matrix.pieces(unit_rows)
    values: torch.Tensor = _values_of(weight.detach(), widens=False).cpu()
    if values.ndim < 2 or not values.numel():
        return iter([values])
    return iter(torch.split(values, round_up(PIECE_VALUES // values[0].numel() + 1, unit_rows)))


def linear(
    input: torch.Tensor,
    weight: Any,
    bias: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor | None:
    """None if torch must do it. `options` are those of `Matrix.multiply`."""
    matrix = matrix_of(weight)
    if not (matrix and len(matrix.shape) == 2 and input.is_floating_point()):
        return None
    if input.device != matrix.device:
        return None
    if torch.is_autocast_enabled(kind := input.device.type):
        with torch.autocast(kind, enabled=False):
            result = linear(input.float(), weight, bias, **options)
        return None if result is None else result.to(torch.get_autocast_dtype(kind))
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1]).float()
    result = matrix.multiply(rows, weight.precision, **options)
    result = result if bias is None else result + bias
    return result.view(*input.shape[:-1], result.shape[-1]).to(input.dtype)


def _multiply(
    input: Any, other: Any, *, out: torch.Tensor | None = None, addend: Any = None, **factors: Any
) -> torch.Tensor | None:
    """`input @ other`, as models and losses that use no linear layer write it."""
    if factors or not isinstance(other, FrozenWeight):
        return None
    is_turned = other._view.is_turned
    result = linear(input, other.t() if is_turned else other, addend, is_transposed=not is_turned)
    return result if result is None or out is None else out.resize_(result.shape).copy_(result)


def _addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> torch.Tensor | None:
    return _multiply(mat1, mat2, addend=input, **options)


def _addmm_(input: Any, mat1: Any, mat2: Any, **factors: Any) -> Any:
    result = _multiply(mat1, mat2, **factors)
    return None if result is None else input.add_(result)


def _embedding(
    input: torch.Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any
) -> torch.Tensor | None:
    if not (matrix := matrix_of(weight)) or max_norm is not None:
        return None
    return matrix.take(input.flatten()).view(*input.shape, matrix.shape[-1])


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool | None:
    """transformers compares tied weights if a file has both."""
    one, other = matrix_of(first.detach()), matrix_of(second.detach())
    if not (one and other and one.shape == other.shape) or one.scales or other.scales:
        return None
    pairs = zip(one.pieces(), other.pieces(), strict=False)
    return None if one.head_rows != other.head_rows else all(torch.equal(*pair) for pair in pairs)


def _view_after(operator: Any, weight: Any = None, *args: Any) -> _View | None:
    """What an operator makes of a weight, if that is a view that needs no memory."""
    if operator in (_aten.detach.default, _aten.alias.default):
        return _View(*weight._view)
    if operator not in _VIEWS or weight.ndim != 2 or not (matrix := _stored(weight)):
        return None
    rows, is_turned = weight._view
    if operator is not _aten.slice.Tensor:
        first, second = args[0] if operator is _aten.permute.default else args or (1, 0)
        turns = (
            first % 2 > second % 2 if operator is _aten.permute.default else (first - second) % 2
        )
        return _View(rows, is_turned != bool(turns))
    given: list[Any] = [*args, *[0, None, None, 1][len(args) :]]
    dimension, start, stop, step = given
    kept = range(weight._content.held.shape[0])[rows][start:stop:step]
    is_plain = kept and step == 1 and dimension % 2 == is_turned and matrix.has_plain_rows
    return _View(slice(kept.start, kept.stop), is_turned) if is_plain else None


def _device_of_copy(operator: Any, weight: Any, options: dict[str, Any]) -> torch.device | None:
    """If an operator only copies a weight, to where it can stay encoded."""
    if operator not in (_aten.clone.default, _aten._to_copy.default) or weight._view.is_turned:
        return None
    device = torch.device(options.get("device") or weight.device)
    if options.get("dtype") not in (None, torch.float32) or device.type not in ("cpu", "cuda"):
        return None
    return torch.empty(0, device=device).device  # with its index


def _stored(weight: FrozenWeight) -> Matrix | None:
    """Its rows, if they are still in their file."""
    held, rows = weight._content.held, weight._view.rows
    if not isinstance(held, Matrix):
        return None
    return held if rows == slice(None) else held.between(rows.start, rows.stop)


def _values_of(value: Any, *, widens: bool) -> Any:
    """An argument, with plain tensors for frozen weights."""
    if isinstance(value, list | tuple):
        return type(value)(map(functools.partial(_values_of, widens=widens), value))
    if not isinstance(value, FrozenWeight):
        return value
    view = value._view
    with torch.inference_mode(False), torch.no_grad():
        if not widens and (matrix := _stored(value)):
            return view._replace(rows=slice(None)).of(matrix.decode().to(matrix.device))
        value.take_memory()
        return view.of(value.behind())


def _on_widened(weight: FrozenWeight, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(_values_of(weight, widens=True), method)(*args, **kwargs)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: linear,
    **dict.fromkeys(
        (torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), _multiply
    ),
    torch.addmm: _addmm,
    torch.Tensor.addmm_: _addmm_,
    functional.embedding: _embedding,
    torch.equal: _equal,
}

for _name in (*ADDRESS_GIVERS, "untyped_storage", "storage", "numpy", "tolist", "__dlpack__"):
    setattr(FrozenWeight, _name, functools.partialmethod(_on_widened, _name))
