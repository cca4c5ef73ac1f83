"""The kernels that can be built, and how a product is put to them."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

from snugfit.compute.products import FLOAT_BYTES, Axis, Digit, Matrix, Product, Window

# A product with fewer rows than this, such as a depthwise convolution, is thin.
_THIN_ROWS = 8

_EVERYWHERE = Window(0, 0, 1, 1)


@dataclass(frozen=True)
class Variant:
    """One family's kernel, with its sizes chosen. A pair is rows, then columns."""

    family: str
    tile: tuple[int, int]  # of the result, for one work-group
    group: tuple[int, int] = (1, 1)  # of work-items
    register_rows: int = 0  # in the CPU family

    @property
    def name(self) -> str:
        return "{}-{}x{}-{}x{}-{}".format(self.family, *self.tile, *self.group, self.register_rows)

    @property
    def source(self) -> str:
        (rows, columns), (group_rows, group_columns) = self.tile, self.group
        sizes = {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "REGISTER_ROWS": self.register_rows}
        if self.family == "gpu":
            sizes = {
                "GROUP_ROWS": group_rows,
                "GROUP_COLUMNS": group_columns,
                "ITEM_ROWS": rows // group_rows,
                "ITEM_COLUMNS": columns // group_columns,
            }
        folder = resources.files("snugfit.compute.opencl")
        files = [(folder / f"{name}.cl").read_text() for name in ("product", self.family)]
        return "\n".join([*(f"#define {name} {size}" for name, size in sizes.items()), *files])

    def work_sizes(self, product: Product) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The global size and the local one."""
        rows, columns, _ = product.sizes
        down = -(-rows // self.tile[0]) * self.group[0]
        across = -(-columns // self.tile[1]) * self.group[1]
        return (across, down, product.batches), (self.group[1], self.group[0], 1)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("cpu", (1152, 512), register_rows=6),  # for 16 registers of 8 floats, or 32 of 4
        Variant("cpu", (1152, 512), register_rows=12),  # for 32 of 16
        Variant("gpu", (32, 32), (8, 8)),
        Variant("gpu", (64, 64), (16, 16)),
        Variant("gpu", (64, 64), (8, 16)),
        Variant("gpu", (4, 64), (1, 64)),
    )
}


def is_thin(product: Product) -> bool:
    return product.sizes[0] < _THIN_ROWS


def matrices(product: Product) -> tuple[Matrix, ...]:
    """In the order of the kernel's arguments. A missing bias is never read."""
    return product.left, product.right, product.bias or product.left, product.result


def encode(product: Product, buffer_address: Callable[[range], int]) -> bytes:
    """As `Product` in `product.cl`. The callback gives the start of the buffer around a tensor."""
    numbers: list[int] = []
    for matrix in matrices(product):
        memory, is_padded = matrix.memory, matrix.window is not None
        numbers += (
            *divmod(memory.start - buffer_address(memory), FLOAT_BYTES),
            len(memory) // FLOAT_BYTES,
            matrix.offset,
            matrix.batch_stride,
            matrix.is_column_major,
            is_padded,
            *(matrix.window or _EVERYWHERE),
            *_digits(matrix.rows, is_padded),
            *_digits(matrix.columns, is_padded),
        )
    head = *product.sizes, product.bias is not None, product.alpha, product.beta
    return struct.pack(f"4i2f{len(numbers)}i", *head, *numbers)


def _digits(axis: Axis, is_padded: bool) -> list[int]:
    """Three of them. Idle ones come first, since kernels are quickest with a long last digit."""
    digits = [d if is_padded else Digit(d.base, d.stride) for d in axis if d.base > 1]
    return [number for digit in [Digit(1, 0)] * (3 - len(digits)) + digits for number in digit]
