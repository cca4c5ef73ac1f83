"""Proves by trial that a matrix product has the same bits in tiles, on this machine.

A library chooses the order of its sums by shapes, strides, alignment and threads, and never by the
data. With random operands another order changes the last bits of most results. So one trial decides
for every call that agrees in those.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from snugfit.errors import BudgetError
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY
from snugfit.memory.tiling.chain import Tile, tiles_of
from snugfit.memory.tiling.ground import Ground
from snugfit.memory.tiling.rows import ALIGNMENT_BYTES, Product, View
from snugfit.plan.records import ProductCut
from snugfit.torch_internals import bare_kernels, operator_named, switched

# Shapes vary too much for trials to pay once so many calls, and this share of all, have had none.
_MAX_MISSES, _MAX_MISSED_SHARE = 4, 0.2


class Proofs:
    def __init__(self, ground: Ground) -> None:
        self._ground = ground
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
                with bare_kernels(), switched(self._ground.device.type, list(cut.product.switches)):
                    self._verdicts[key] = self._try(*key)
            except (*OUT_OF_MEMORY, BudgetError):
                self._verdicts[key] = False
        return self._verdicts[key]

    def _try(self, product: Product, tiles: Sequence[Tile]) -> bool:
        ground, kwargs = self._ground, dict(product.kwargs)
        generator = torch.Generator(ground.device).manual_seed(0)
        operands = [
            self._random(view, alignment, product.dtype, generator)
            for view, alignment in zip(product.views, product.alignments, strict=True)
        ]
        whole = ground.run_whole(product.info, tuple(operands), kwargs)

        def cut(tile: Tile) -> list[torch.Tensor]:
            rows, pairs = (0, *tile.of(len(whole))), zip(operands, product.views, strict=True)
            return [whole.narrow(*rows), *(t.narrow(*rows) if v.is_cut else t for t, v in pairs)]

        for tile in tiles:
            expected, *args = ground.reaching([whole, *operands], functools.partial(cut, tile))
            if not self._run(
                "equal", ground.run_whole(product.info, tuple(args), kwargs), expected
            ):
                return False
        return True

    def _random(
        self, view: View, alignment: int, dtype: torch.dtype, generator: torch.Generator
    ) -> torch.Tensor:
        last = sum(
            (size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)
        )
        memory = self._ground.reaching(
            (),
            lambda: torch.empty(
                last + 1 + ALIGNMENT_BYTES, dtype=dtype, device=self._ground.device
            ),
        )
        operand = memory.as_strided(view.shape, view.strides, alignment // dtype.itemsize)
        self._run("uniform_", memory, -1, 1, generator=generator)
        return operand

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._ground.run_whole(operator_named(f"aten::{name}"), args, kwargs)
