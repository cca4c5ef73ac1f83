"""The kernels that can be built, and how a step is put to them."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

from snugfit.compute.opencl.driver import Identity
from snugfit.compute.opencl.launches import Span, Work
from snugfit.compute.products import FLOAT_BYTES, Axis, Digit, Softmax, Step, Window

# A product with fewer rows than this, such as a depthwise convolution, is thin.
_THIN_ROWS = 8

# A score takes about as long as this many operations of a product.
_SOFTMAX_FLOPS = 200

# A tile's tables and stores take about as long as this many terms of its sums.
_SETUP_TERMS = 48

_EVERYWHERE = Window(0, 0, 1, 1)


@dataclass(frozen=True)
class Variant:
    """One family's kernel, with its sizes chosen. A pair is rows, then columns."""

    family: str
    tile: tuple[int, int]  # of the result, for one work-group
    group: tuple[int, int] = (1, 1)  # of work-items
    registers: tuple[int, int] = (0, 0)  # the sums that the CPU family keeps in them

    @property
    def name(self) -> str:
        sizes = self.group if self.family == "gpu" else self.registers
        return "{}-{}x{}-{}x{}".format(self.family, *self.tile, *sizes)

    @property
    def source(self) -> str:
        names = "TILE_ROWS", "TILE_COLUMNS", "GROUP_ROWS", "GROUP_COLUMNS", "REGISTER_ROWS", "PANEL"
        sizes = zip(names, (*self.tile, *self.group, *self.registers), strict=True)
        folder = resources.files("snugfit.compute.opencl")
        parts = "product", "encodings", "softmax", self.family
        files = [(folder / f"{name}.cl").read_text() for name in parts]
        return "\n".join([*(f"#define {name} {size}" for name, size in sizes), *files])

    def work(self, step: Step) -> Work:
        if isinstance(step, Softmax):
            (rows, columns), items = step.sizes, math.prod(self.group)
            return Work(-(-rows // items), 1, items * columns * _SOFTMAX_FLOPS)
        rows, columns, depth = step.sizes
        tiles = -(-rows // self.tile[0]) * -(-columns // self.tile[1])
        return Work(step.batches * tiles, depth, 2 * math.prod(self.tile), _SETUP_TERMS)

    def work_sizes(self, span: Span) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The global size and the local one."""
        return (*self.group[::-1], span.groups), (*self.group[::-1], 1)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("cpu", (1152, 512), registers=(6, 16)),  # for 16 registers of 8 floats, or 32 of 4
        Variant("cpu", (1152, 512), registers=(12, 16)),  # for 32 of 8
        Variant("cpu", (1152, 512), registers=(12, 32)),  # for 32 of 16
        Variant("gpu", (32, 32), (8, 8)),
        Variant("gpu", (64, 64), (16, 16)),
        Variant("gpu", (64, 64), (8, 16)),
        Variant("gpu", (4, 64), (1, 64)),
    )
}


def family_for(identity: Identity) -> str:
    """Mesa compiles a kernel as a shader even for the CPU, and never finishes the CPU family's."""
    return "cpu" if identity.kind == "cpu" and "rusticl" not in identity.driver else "gpu"


def is_thin(step: Step) -> bool:
    return step.sizes[0] < _THIN_ROWS


def encode(step: Step, buffer_address: Callable[[range], int]) -> bytes:
    """As its record in `product.cl`, after the span. The callback gives the start of a buffer."""
    numbers: list[int] = []
    for matrix in step.matrices:
        memory, is_padded = matrix.memory, matrix.window is not None
        numbers += (
            *divmod(memory.start - buffer_address(memory), FLOAT_BYTES),
            len(memory) // FLOAT_BYTES,
            matrix.offset,
            matrix.batch_stride,
            matrix.is_column_major,
            matrix.encoding,
            is_padded,
            *(matrix.window or _EVERYWHERE),
            *_digits(matrix.rows, is_padded),
            *_digits(matrix.columns, is_padded),
        )
    if isinstance(step, Softmax):
        head = struct.pack("4i", *step.sizes, step.causal_rows, step.slopes is not None)
    else:
        settings = step.bias is not None, step.accumulates, step.alpha, step.beta
        head = struct.pack("4i2f", *step.sizes[:2], *settings)
    return head + struct.pack(f"{len(numbers)}i", *numbers)


def _digits(axis: Axis, is_padded: bool) -> list[int]:
    """Three of them. Idle ones come first, since kernels are quickest with a long last digit."""
    digits = [d if is_padded else Digit(d.base, d.stride) for d in axis if d.base > 1]
    return [number for digit in [Digit(1, 0)] * (3 - len(digits)) + digits for number in digit]
