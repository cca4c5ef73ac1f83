"""snugfit and its peers. Each saves into a folder of its own, durably, and keeps three saves."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import zstandard
from zipnn import ZipNN

import snugfit
from snugfit.snapshots import tree

KEEP = 3

Tensors = dict[str, torch.Tensor]


def distinct_tensors(state: dict) -> Tensors:
    """By dotted key. Tied weights count once, as in `torch.save`."""
    found: dict[int, tuple[str, torch.Tensor]] = {}

    def visit(value: object, keys: tuple) -> None:
        if isinstance(value, torch.Tensor):
            found.setdefault(value.data_ptr(), (tree.dotted(keys), value))
        for key, item in tree.children(value):
            visit(item, (*keys, key))

    visit(state, ())
    return dict(found.values())


def raw(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()


class Saver:
    """Times each save, and logs the files that really appear and vanish."""

    def __init__(self, folder: Path, save: Callable[[int, dict], None]) -> None:
        folder.mkdir()
        self.folder, self._save = folder, save
        self.seconds: list[float] = []
        self.log: list[tuple[str, int | None]] = []  # a file and its bytes, or None as it goes
        self._files: dict[str, int] = {}
        self.max_disk_bytes = 0

    def save(self, step: int, state: dict) -> None:
        started = time.perf_counter()
        self._save(step, state)
        self.seconds.append(time.perf_counter() - started)
        files = {path.stem: path.stat().st_size for path in self.folder.iterdir()}
        self.log += [(name, size) for name, size in files.items() if name not in self._files]
        self.log += [(name, None) for name in self._files if name not in files]
        self._files = files
        self.max_disk_bytes = max(self.max_disk_bytes, sum(files.values()))

    @property
    def written_bytes(self) -> int:
        return sum(size or 0 for _, size in self.log)


def with_snugfit(folder: Path, **options: object) -> Saver:
    return Saver(folder, snugfit.Snapshots(folder, keep=KEEP, **options).save)


def with_peer(folder: Path, write: Callable[[dict, object], object], *, chained: bool) -> Saver:
    """No link of a chain can be deleted."""

    def save(step: int, state: dict) -> None:
        with open(folder / str(step), "wb", buffering=0) as file:
            write(state, file)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if not chained:
            (folder / str(step - KEEP)).unlink(missing_ok=True)

    return Saver(folder, save)


def peers(root: Path, previous: Tensors) -> dict[str, Saver]:
    """The delta peers code against `previous`: the very last save, held in memory for them."""

    def write_safetensors(state: dict, file) -> None:
        safetensors.torch.save_file(distinct_tensors(state), file.name)
        with open(file.name, "rb") as written:  # it may have replaced the file
            os.fsync(written.fileno())

    def write_zstd(state: dict, file) -> None:
        with zstandard.ZstdCompressor(3, threads=-1).stream_writer(file, closefd=False) as stream:
            torch.save(state, stream)

    def write_zipnn(state: dict, file) -> None:
        for name, tensor in distinct_tensors(state).items():
            data = raw(tensor).tobytes()
            if not tensor.is_floating_point() or len(data) < 256:
                file.write(data)
                continue
            options = {"bytearray_dtype": str(tensor.dtype).removeprefix("torch.")}
            if name in previous:
                coder = ZipNN(delta_compressed_type="byte", **options)
                file.write(coder.compress(data, delta_second_data=raw(previous[name]).tobytes()))
            else:
                file.write(ZipNN(**options).compress(data))

    def count_leading_bits(state: dict, file) -> None:
        """Each word costs a count of the leading bits it shares, and the rest. Only sized."""
        bits = 0
        for name, tensor in distinct_tensors(state).items():
            width = 8 * tensor.element_size()
            if name not in previous or width > 32:
                bits += tensor.numel() * width
                continue
            differing = (raw(tensor) ^ raw(previous[name])).view(f"u{width // 8}")
            lengths = np.frexp(differing[differing > 0].astype(np.float64))[1]
            # The count stops one short of the width, so that it fits in 5 bits, or 4.
            bits += int(lengths.sum()) + len(differing) - len(lengths)
            bits += len(differing) * (width - 1).bit_length()
        file.truncate(bits // 8)

    writers = {
        "torch.save": (torch.save, False),
        "safetensors": (write_safetensors, False),
        "zstd -3": (write_zstd, False),
        "shared leading bits": (count_leading_bits, True),
        "ZipNN, delta": (write_zipnn, True),
    }
    return {
        label: with_peer(root / label, write, chained=chained)
        for label, (write, chained) in writers.items()
    }
