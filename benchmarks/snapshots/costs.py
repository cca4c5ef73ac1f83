"""The codec's speed on one core, and the memory that saving and restoring take."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import snugfit
from benchmarks.snapshots.savers import Tensors, raw
from snugfit.snapshots import codec
from snugfit.snapshots.arrays import dtype_name
from snugfit.snapshots.records import CHUNK_BYTES
from snugfit.system.limits import peak_bytes, resident_bytes
from snugfit.units import MIB


def codec_speeds(new: Tensors, old: Tensors) -> dict[str, float]:
    """In MB/s, against `old` where it has the tensor. The choice of a coding is included."""
    os.sync()  # the drive is still busy with the saves
    passes = [_codec_pass(new, old) for _ in range(7)]
    return {way: statistics.median(speeds[way] for speeds in passes) for way in passes[0]}


def _codec_pass(new: Tensors, old: Tensors) -> dict[str, float]:
    scratch = codec.new_buffer(codec.scratch_bytes(CHUNK_BYTES))
    out, chunk, reference = (codec.new_buffer(CHUNK_BYTES + codec.SPARE_BYTES) for _ in range(3))
    total_bytes, encoding, decoding = 0, 0.0, 0.0
    for name, tensor in new.items():
        word = codec.word_of(dtype_name(tensor.dtype), tensor.element_size())
        for start in range(0, tensor.nbytes, CHUNK_BYTES):
            size = min(CHUNK_BYTES, tensor.nbytes - start)
            chunk[:size] = raw(tensor)[start : start + size]
            reference[:size] = raw(old.get(name, tensor))[start : start + size]
            before = reference[:size] if name in old else None
            started = time.perf_counter()
            stored, delta = codec.encode(chunk[:size], before, word, scratch, out)
            encoded = time.perf_counter()
            assert codec.decode(stored, reference[:size], over_reference=delta)
            decoding += time.perf_counter() - encoded
            encoding += encoded - started
            total_bytes += size
            assert np.array_equal(reference[:size], chunk[:size])
    return {"encode": total_bytes / encoding / 1e6, "decode": total_bytes / decoding / 1e6}


def extra_bytes(root: Path, state_mib: int) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_extra_bytes, root, state_mib).result()


def _extra_bytes(root: Path, state_mib: int) -> int:
    """The peak above a state of random weights, over four saves and a restore. Imports count."""
    state = [torch.randn(MIB) for _ in range(state_mib // 4)]
    state[0].mul_(1)
    before_bytes = resident_bytes()
    with tempfile.TemporaryDirectory(dir=root) as folder, snugfit.Snapshots(folder) as snapshots:
        for step in range(4):
            for tensor in state:
                tensor.mul_(1.001)
            snapshots.save(step, state)
        snapshots.restore(state)
    return peak_bytes() - before_bytes
