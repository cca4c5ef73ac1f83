"""Computes the frozen part's outputs once, and serves batches from them."""

import contextlib
import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.errors import SnugfitError
from snugfit.recipes.batching import Prefetcher, longest_first
from snugfit.recipes.feature_file import CHECKSUM_BYTES, FeatureFile
from snugfit.recipes.freezing import FrozenPart
from snugfit.recipes.host import Host
from snugfit.recipes.models.base import Batch, Indexes, Items, Model
from snugfit.units import format_size


class NotCachedError(Exception):
    """The reason, which completes "... are not cached, since"."""


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]  # of the features of one item, or of one of its tokens
    has_tokens: bool

    def count_values(self, items: Items) -> NDArray[np.int64]:
        rows = items.tokens if self.has_tokens else np.ones(len(items))
        return rows.astype(np.int64) * math.prod(self.shape)

    def split(self, features: torch.Tensor, lengths: list[int]) -> list[bytearray]:
        """Copies, so that no NumPy view takes a tensor out of the plan."""
        records = []
        for row, length in zip(features, lengths, strict=True):
            row = row[:length] if self.has_tokens else row
            records.append(record := bytearray(4 * row.numel()))
            torch.frombuffer(record, dtype=torch.float32).view(row.shape).copy_(row)
        return records

    def join(self, frame: Batch, records: list[NDArray[np.float32]]) -> Batch:
        width = frame.inputs["input_ids"].shape[1:] if self.has_tokens else ()
        features = torch.zeros(len(records), *width, *self.shape)
        rows = features.numpy().reshape(len(records), -1)  # an operator for each costs far more
        for row, record in zip(rows, records, strict=True):
            row[: len(record)] = record
        return frame._replace(features=features)


@dataclass(kw_only=True)
class _CachedItems(Items):
    source: Items
    file: FeatureFile
    layout: _Layout

    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        return self.layout.join(self.source.frame(indexes), [self.file.read(i) for i in indexes])


class FeatureCache:
    """Raises `NotCachedError` if the cache would not work, or would write too much."""

    def __init__(
        self,
        model: Model,
        frozen: FrozenPart,
        host: Host,
        directory: Path,
        splits: Mapping[str, Items],
    ) -> None:
        self._model, self._frozen, self._host = model, frozen, host
        self._paths = {name: directory / f"{name}.features" for name in splits}
        self._splits = splits
        self._files: list[FeatureFile] = []
        try:
            self._layout = self._try_out(next(iter(splits.values())))
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            if isinstance(error, SnugfitError):
                raise
            raise NotCachedError(f"this model cannot start from them ({error})") from error
        self._check_size(directory.parent)

    @property
    def written_bytes(self) -> int:
        return sum(file.written_bytes for file in self._files)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def fill(self, name: str, key: bytes, batch_size: int, between: Callable[[], object]) -> Items:
        """Computes what is missing. The batches are always the same, and so are the bits."""
        items, layout = self._splits[name], self._layout
        file = FeatureFile(self._paths[name], key + name.encode(), layout.count_values(items))
        self._files.append(file)
        batch_size = min(batch_size, self._model.forward_batch_size)
        missing = (b for b in longest_first(items.tokens, batch_size) if not all(map(file.has, b)))
        with contextlib.closing(Prefetcher(items.batch)(missing)) as batches:
            for indexes, batch in batches:
                with self._host.step():
                    features = self._frozen.features(batch.to(self._host.device))
                    records = layout.split(features, items.tokens[list(indexes)].tolist())
                    del features
                for index, record in zip(indexes, records, strict=True):
                    file.write(index, record)
                between()
        return _CachedItems(
            examples=items.examples,
            tokens=items.tokens,
            targets=items.targets,
            source=items,
            file=file,
            layout=layout,
        )

    def _try_out(self, items: Items) -> _Layout:
        """The loss must be the same by both ways, on the shortest item beside another."""
        indexes = [int(items.tokens.argmin()), len(items) - 1]
        batch, device = items.batch(indexes), self._host.device
        with self._model.in_float32(), self._host.step(), torch.no_grad():
            features = self._frozen.features(batch.to(device))
            has_tokens = bool(items.tokens.any()) and features.ndim > 2
            layout = _Layout(tuple(features.shape[1 + has_tokens :]), has_tokens)
            records = layout.split(features, items.tokens[indexes].tolist())
            arrays = [np.frombuffer(record, np.float32) for record in records]
            skipping = layout.join(items.frame(indexes), arrays)
            losses = [self._model.run(way.to(device)).loss for way in (batch, skipping)]
        if not math.isclose(*losses, rel_tol=1e-5, abs_tol=1e-6):
            raise NotCachedError("the rest of this model needs more than one tensor from there")
        return layout

    def _check_size(self, out: Path) -> None:
        """A cache is written once, and may take a day of the write limit."""
        size_bytes = sum(
            4 * int(self._layout.count_values(items).sum()) + CHECKSUM_BYTES * len(items)
            for items in self._splits.values()
        )
        need = f"they take {format_size(size_bytes)}"
        if size_bytes > self._host.bytes_per_day:
            allowed = format_size(self._host.bytes_per_day)
            raise NotCachedError(f"{need}, and --write-limit allows {allowed} a day")
        held_bytes = sum(512 * p.stat().st_blocks for p in self._paths.values() if p.exists())
        if size_bytes > (shutil.disk_usage(out).free + held_bytes) / 2:
            raise NotCachedError(f"{need}, which is over half of the free space in {out}")
