"""A matrix as its file has it, in slabs of rows. An operator needs only one slab in memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from snugfit.units import MIB
from snugfit.weights import kernels, operators
from snugfit.weights.files import Extent
from snugfit.weights.kernels import PRECISIONS, Encoding, Layout
from snugfit.weights.precision import Precision

# A layer's matrix is mostly one slab, since joining the results of several takes time. A vocabulary
# is cut finely, since the loss has the logits of a whole slab at once.
_MAX_SLAB_BYTES, _MAX_WHOLE_ROWS, SLAB_ROWS = 48 * MIB, 30_000, 2048

_MAX_GPU_VALUES = 2**23  # a GPU decodes a whole slab at once

_MAX_PARTS = 256

_CPU = torch.device("cpu")

PIECE_VALUES = 2**19  # at a time, where all of a matrix is read in turn


class Scales(NamedTuple):
    """What bitsandbytes keeps beside a matrix's codes."""

    table: torch.Tensor
    block: int
    scales: Extent
    outer_block: int = 0
    outer_scales: Extent | None = None


class LowRank(NamedTuple):
    """Adds `up @ down * scaling` to a matrix."""

    down: torch.Tensor
    up: torch.Tensor
    scaling: float


class Slab(NamedTuple):
    start: int  # its first row
    layout: Layout
    parts: list[torch.Tensor]


@dataclass(frozen=True, eq=False)
class Matrix:
    extent: Extent
    encoding: Encoding
    shape: tuple[int, ...]  # a row is the last dimension
    head_rows: int = 0
    scales: Scales | None = None
    update: LowRank | None = None  # of an adapter that has been merged
    device: torch.device = _CPU  # of its slabs, its update, and what `take` gives

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def has_plain_rows(self) -> bool:
        """Whether each lies in its place, and is decoded by itself. Every embedding is so."""
        return not (self.scales or self.head_rows)

    @functools.cached_property
    def slabs(self) -> list[Slab]:
        is_whole = self.rows <= _MAX_WHOLE_ROWS and self.extent.size_bytes <= _MAX_SLAB_BYTES
        count = self.rows if is_whole else SLAB_ROWS
        if not is_whole and self.rows <= _MAX_WHOLE_ROWS:
            count = -(-self.rows // -(-self.extent.size_bytes // _MAX_SLAB_BYTES))
        load = Extent.map
        if self.device != _CPU:
            cuts = -(-math.prod(self.shape) // _MAX_GPU_VALUES)
            count = min(count, -(-self.rows // cuts))
            load = functools.partial(Extent.send_to, device=self.device)
        with torch.inference_mode(False):
            return [self._slab(*rows, load) for rows in self._cut(count)]

    def to(self, device: torch.device) -> "Matrix":
        """Its slabs go to a GPU as they are encoded, when they are first asked for."""
        if device == self.device:
            return self
        if update := self.update:
            update = update._replace(down=update.down.to(device), up=update.up.to(device))
        return dataclasses.replace(self, device=device, update=update)

    def multiply(
        self,
        inputs: torch.Tensor,
        precision: Precision,
        *,
        is_transposed: bool = False,
        adapter: LowRank | None = None,
        dropped: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`inputs @ self.T`, or `inputs @ self`. An adapter may see inputs with dropout."""
        if not len(inputs):  # nothing need be read
            return inputs[:, :1].expand(0, self.shape[1 if is_transposed else 0]).clone()
        if is_transposed:
            parts = inputs.split([slab.layout.rows for slab in self.slabs], 1)
            pairs = zip(self.slabs, parts, strict=True)
            results = (self.multiply_slab(*pair, precision, is_transposed=True) for pair in pairs)
            return functools.reduce(torch.add, results)
        outputs = [
            self.multiply_slab(slab, inputs, precision, adapter=adapter, dropped=dropped)
            for slab in self.slabs
        ]
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0]

    def multiply_slab(
        self,
        slab: Slab,
        inputs: torch.Tensor,
        precision: Precision,
        *,
        is_transposed: bool = False,
        adapter: LowRank | None = None,
        dropped: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights = slab.parts, slab.layout, PRECISIONS.index(precision), is_transposed
        assert not (adapter and self.update)
        if not (low_rank := adapter or self.update):
            return operators.product(inputs, *weights, None, None, None, 1.0)
        down, up, scaling = low_rank
        if slab.layout.rows < len(up):
            up = up[slab.start :][: slab.layout.rows]
        extra: tuple[torch.Tensor | None, ...]
        if is_transposed:
            extra = inputs @ up * scaling, down, None
        elif dropped is None:
            extra = inputs.detach() @ down.T * scaling, up, down
        else:
            extra = dropped @ down.T * scaling, up, None
        return operators.product(inputs, *weights, *extra, scaling)

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """These rows, of which only those are read."""
        numbers: list[int] = rows.tolist()
        if numbers and not 0 <= min(numbers) <= max(numbers) < self.rows:
            raise IndexError("index out of range in self")
        if not self.has_plain_rows:
            return self.decode()[numbers].to(self.device)
        size_bytes = self.encoding.size_bytes(self.shape[-1])
        offsets = [self.extent.offset + number * size_bytes for number in numbers]
        layout = Layout(self.encoding.number, len(numbers), self.shape[-1])
        values = kernels.available()[0].decode([self.extent.file.read(offsets, size_bytes)], layout)
        return self._updated(values.to(self.device), rows)

    def pieces(self, unit_rows: int = 1) -> Iterator[torch.Tensor]:
        """All of its rows in turn, in float32 on the CPU, with little in memory at a time."""
        for start, stop in self._cut(PIECE_VALUES // self.shape[-1] + 1, unit_rows):
            _, layout, parts = self._slab(start, stop, Extent.read)
            yield self._updated(kernels.available()[0].decode(parts, layout), slice(start, stop))

    def decode(self) -> torch.Tensor:
        values, start = torch.empty(self.rows, self.shape[-1], dtype=torch.float32, device="cpu"), 0
        for piece in self.pieces():
            values[start : start + len(piece)] = piece
            start += len(piece)
        return values.view(self.shape)

    def between(self, start: int, stop: int) -> "Matrix":
        """Those rows. A loss that goes through a head in parts asks for the same ones each step."""
        if (start, stop) not in self._parts:
            if len(self._parts) >= _MAX_PARTS:
                self._parts.clear()
            row_bytes, update = self.encoding.size_bytes(self.shape[1]), self.update
            self._parts[start, stop] = dataclasses.replace(
                self,
                extent=self.extent.part(start * row_bytes, stop * row_bytes),
                shape=(stop - start, self.shape[1]),
                update=update and update._replace(up=update.up[start:stop]),
            )
        return self._parts[start, stop]

    @functools.cached_property
    def _parts(self) -> dict[tuple[int, int], "Matrix"]:
        return {}

    def merged(self, adapter: LowRank) -> "Matrix":
        down, up = adapter.down.detach(), adapter.up.detach() * adapter.scaling
        if self.update:
            down, up = torch.cat([self.update.down, down]), torch.cat([self.update.up, up], 1)
        merged = dataclasses.replace(self, update=LowRank(down.clone(), up, 1.0))
        vars(merged)["slabs"] = self.slabs
        return merged

    def _updated(self, values: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        if not self.update:
            return values
        return values.addmm_(self.update.up[rows].to(values), self.update.down.to(values))

    def _cut(self, count: int, unit_rows: int = 1) -> Iterator[tuple[int, int]]:
        """Into about so many rows. No cut parts a head, or values that share a scale."""
        shared = self.scales.block * max(self.scales.outer_block, 1) if self.scales else 1
        unit = math.lcm(unit_rows, self.head_rows or 1, shared // math.gcd(shared, self.shape[-1]))
        count += -count % unit
        return ((start, min(start + count, self.rows)) for start in range(0, self.rows, count))

    def _slab(self, start: int, stop: int, load: Callable[[Extent], torch.Tensor]) -> Slab:
        columns, encoding, scales = self.shape[-1], self.encoding, self.scales

        def part(extent: Extent, values: int, size_bytes: int) -> torch.Tensor:
            """`extent` has so many bytes for each so many values."""
            first, last = start * columns // values, -(-stop * columns // values)
            return load(extent.part(first * size_bytes, last * size_bytes))

        layout = Layout(encoding.number, stop - start, columns, self.head_rows)
        parts = [part(self.extent, encoding.block_values, encoding.block_bytes)]
        if scales:
            layout = layout._replace(scale_block=scales.block, outer_block=scales.outer_block)
            table = scales.table.to(parts[0].device)
            parts += table, part(scales.scales, scales.block, 1 if scales.outer_block else 4)
        if scales and scales.outer_scales:
            parts.append(part(scales.outer_scales, scales.block * scales.outer_block, 4))
        return Slab(start, layout, parts)
