"""The native decoders and products, through ctypes. Every call releases the GIL."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_void_p
from typing import Any, NamedTuple

import torch

from snugfit.errors import SnugfitError
from snugfit.torch_internals import bare_kernels, parallel_for_address, tensor_address
from snugfit.weights.precision import Precision

PRECISIONS = Precision.FLOAT32, Precision.BFLOAT16, Precision.INT8  # by their native numbers

# These name the points of a grid, which the `gguf` package has.
_WITH_GRID = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"


class Encoding(NamedTuple):
    number: int  # as in a GGUF file
    name: str
    block_values: int
    block_bytes: int

    def size_bytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


class Layout(NamedTuple):
    """Of a matrix. Its `parts` are its bytes, and for bitsandbytes a table and the scales."""

    encoding: int
    rows: int
    columns: int
    head_rows: int = 0  # if not 0, the two halves of each so many rows are stored interleaved
    scale_block: int = 0  # bitsandbytes: values for each scale
    outer_block: int = 0  # and if those are quantized too, scales for each of their own


class _Encoding(ctypes.Structure):
    _fields_ = (
        ("number", c_int64),
        ("name", c_char_p),
        ("block_values", c_int64),
        ("block_bytes", c_int64),
        ("decode", c_void_p),
    )


class _Product(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("set", "parallel_for")),
        *((name, c_int64) for name in ("threads", "precision", "is_transposed", "tokens")),
        *((name, c_int64) for name in Layout._fields),
        *((name, c_void_p) for name in ("data", "table", "scales", "outer_scales")),
        *((name, c_void_p) for name in ("inputs", "result", "scratch", "low_rank")),
    )


class Kernels:
    """Those of one instruction set. Tensors are contiguous, and all but `parts` are float32."""

    def __init__(self, address: int) -> None:
        self._address, self._parallel_for = address, parallel_for_address()
        self.name: str = _library().sf_name(address).decode()

    @functools.cached_property
    def encodings(self) -> dict[int, Encoding]:
        listed = itertools.takewhile(lambda e: e.name, _library().sf_encodings(self._address))
        return {
            e.number: Encoding(e.number, e.name.decode(), e.block_values, e.block_bytes)
            for e in listed
        }

    def has(self, precision: Precision) -> bool:
        """Whether the processor has instructions for it. Otherwise it only gives the same sums."""
        return not _library().sf_is_emulated(self._address, PRECISIONS.index(precision))

    def decode(self, parts: Sequence[torch.Tensor], layout: Layout) -> torch.Tensor:
        with bare_kernels():  # or a budget might take it for empty, and "recompute" it
            result = torch.empty(layout.rows, layout.columns, dtype=torch.float32, device="cpu")
        _library().sf_decode(ctypes.byref(self._describe(parts, layout, result)))
        return result

    def multiply(
        self,
        inputs: torch.Tensor,
        parts: Sequence[torch.Tensor],
        layout: Layout,
        precision: int,
        is_transposed: bool,
        low_rank: tuple[torch.Tensor, torch.Tensor] | None,
        result: torch.Tensor,
    ) -> None:
        """`low_rank` is other inputs and weights, whose product is added in float32."""
        product = self._describe(parts, layout, result, inputs, is_transposed)
        product.precision = precision
        if low_rank:
            narrow, up = low_rank
            second = self._describe([up], Layout(0, *up.shape), result, narrow, is_transposed)
            product.low_rank = ctypes.addressof(second)
        product.scratch = product.result  # any address will do for measuring
        # From torch's allocator, so that a budget makes room for it.
        scratch = result.new_empty(_library().sf_scratch_bytes(ctypes.byref(product)) // 4)
        product.scratch = tensor_address(scratch)
        _library().sf_multiply(ctypes.byref(product))

    def _describe(
        self,
        parts: Sequence[torch.Tensor],
        layout: Layout,
        result: torch.Tensor,
        inputs: torch.Tensor | None = None,
        is_transposed: bool = False,
    ) -> _Product:
        settings = self._address, self._parallel_for, torch.get_num_threads(), 0, is_transposed
        product = _Product(*settings, len(result), *layout, *map(tensor_address, parts))
        if (name := self.encodings[layout.encoding].name) in _WITH_GRID:
            product.table = _grid(name).ctypes.data
        product.inputs = None if inputs is None else tensor_address(inputs)
        product.result = tensor_address(result)
        return product


@functools.cache
def available() -> list[Kernels]:
    """For each instruction set that this processor has. The first is the fastest, and is used."""
    addresses = (c_void_p * 8)()
    return [Kernels(at) for at in addresses[: _library().sf_instruction_sets(addresses)] if at]


def multiply_into(
    result: torch.Tensor,
    inputs: torch.Tensor,
    parts: list[torch.Tensor],
    layout: Sequence[int],
    precision: int,
    is_transposed: bool,
    narrow: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
    *_: Any,
) -> torch.Tensor:
    """`operators.product` on the CPU, below the dispatcher."""
    low_rank = None if narrow is None or up is None else (narrow.contiguous(), up.contiguous())
    if result.numel():
        available()[0].multiply(
            inputs.contiguous(), parts, Layout(*layout), precision, is_transposed, low_rank, result
        )
    return result


def encoding_named(name: str) -> Encoding:
    return next(e for e in available()[0].encodings.values() if e.name == name)


def choose(precision: Precision) -> Precision:
    """What `AUTO` comes to on this processor."""
    if precision is not Precision.AUTO:
        return precision
    return next(filter(available()[0].has, reversed(PRECISIONS)))


@functools.cache
def _grid(name: str) -> Any:
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.astype("float32", order="C")


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("snugfit.weights._kernels")
    if spec is None or spec.origin is None:
        raise SnugfitError("snugfit's native kernels are not built. Install the package with pip.")
    library = ctypes.CDLL(spec.origin)
    function: Any
    for function, result, *arguments in (
        (library.sf_instruction_sets, c_int64, c_void_p),
        (library.sf_name, c_char_p, c_void_p),
        (library.sf_encodings, POINTER(_Encoding), c_void_p),
        (library.sf_is_emulated, c_bool, c_void_p, c_int64),
        (library.sf_scratch_bytes, c_int64, c_void_p),
        (library.sf_multiply, None, c_void_p),
        (library.sf_decode, None, c_void_p),
    ):
        function.restype, function.argtypes = result, arguments
    return library
