"""Proves by trial that a matrix product has the same bits in tiles, on this machine.

A library chooses the order of its sums by shapes, strides, alignment and threads, and never by the
data. With random operands another order changes the last bits of most results. So one trial decides
for every call that agrees in those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, Pinner
from snugfit.memory.tiling.chain import Tile, tiles_of
from snugfit.memory.tiling.rows import ALIGNMENT_BYTES, Product, View
from snugfit.plan.records import ProductCut
from snugfit.torch_internals import bare_kernels, operator_named, switched

# Shapes vary too much for trials to pay once so many calls, and this share of all, have had none.
_MAX_MISSES, _MAX_MISSED_SHARE = 4, 0.2


class Proofs:
    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self._verdicts: dict[tuple[Product, tuple[Tile, ...]], bool] = {}
        self._hits = self._misses = 0

    @property
    def are_futile(self) -> bool:
        return self._misses >= max(_MAX_MISSES, _MAX_MISSED_SHARE * (self._hits + self._misses))

    def holds(self, product: Product, tiles: Sequence[Tile]) -> bool:
        """In a step. A cut that has not been tried does not hold."""
        verdict = self._verdicts.get((product, tuple(tiles)), False)
        self._hits, self._misses = self._hits + verdict, self._misses + (not verdict)
        return verdict

    def failures(self, cuts: Iterable[ProductCut]) -> set[ProductCut]:
        """Between steps. Tries the cuts that are new, and returns those that do not hold."""
        return {cut for cut in cuts if self.are_futile or not self._verdict(cut)}

    def _verdict(self, cut: ProductCut) -> bool:
        assert isinstance(cut.product, Product)
        key = cut.product, tuple(tiles_of(cut.parts, cut.tiles))
        if key not in self._verdicts:
            try:
                with bare_kernels(), switched("cpu", list(cut.product.switches)):
                    self._verdicts[key] = self._try(*key)
            except OUT_OF_MEMORY:
                self._verdicts[key] = False
        return self._verdicts[key]

    def _try(self, product: Product, tiles: Sequence[Tile]) -> bool:
        generator, kwargs = torch.Generator().manual_seed(0), dict(product.kwargs)
        operands = [
            self._random(view, alignment, product.dtype, generator)
            for view, alignment in zip(product.views, product.alignments, strict=True)
        ]
        whole = self._pinner.run(product.info, tuple(operands), kwargs)
        for tile in tiles:
            rows = 0, *tile.of(len(whole))
            pairs = zip(operands, product.views, strict=True)
            args = tuple(tensor.narrow(*rows) if view.is_cut else tensor for tensor, view in pairs)
            part = self._pinner.run(product.info, args, kwargs)
            if not self._run("equal", part, whole.narrow(*rows)):
                return False
        return True

    def _random(
        self, view: View, alignment: int, dtype: torch.dtype, generator: torch.Generator
    ) -> torch.Tensor:
        last = sum(
            (size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)
        )
        memory = torch.empty(last + 1 + ALIGNMENT_BYTES, dtype=dtype, device="cpu")
        self._run("uniform_", memory, -1, 1, generator=generator)
        return memory.as_strided(view.shape, view.strides, alignment // dtype.itemsize)

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._pinner.run(operator_named(f"aten::{name}"), args, kwargs)
