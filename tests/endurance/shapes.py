"""Steps of ever new shapes, with evaluations, saves and forks between them. Nothing may grow."""

import contextlib
import os
from pathlib import Path

import torch

import snugfit
from endurance.learner import Learner
from snugfit.units import MIB
from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import in_child

# oneDNN's caches of kernels come to take about half of it.
_ROOM_MIB = 180

# What the last fifth of the run may have over the second, beyond a twentieth.
_NOISE = {"memory outside tensors (MiB)": 0, "mappings": 50, "descriptors": 0, "swap (MiB)": 16}


def run(count, seed, folder):
    bits, stats, samples = in_child(_train_in_budget, count, seed, folder)
    assert bits == in_child(_train, count, seed, contextlib.nullcontext, lambda *_: None)
    figures = {"steps": count, "stats": stats}
    for name, noise in _NOISE.items():
        values, fifth = [sample[name] for sample in samples], len(samples) // 5
        figures[name] = most = [max(values[n * fifth : (n + 1) * fifth]) for n in range(5)]
        assert most[-1] <= 1.05 * most[1] + noise, f"{name} grew, by fifths of the run: {most}"
    return figures


def _train(count, seed, step, between):
    learner = Learner(seed)
    bank = [torch.rand(MIB) for _ in range(48)]  # it does not fit, and keeps changing its sizes
    for number in range(1, count + 1):
        with step():
            learner.learn()
            old, new, length = (int(torch.randint(stop, ())) for stop in (48, 48, 2 * MIB))
            bank[new] = torch.rand(length + 1) + bank[old].mean() / 2
        for _ in range(3 if number % 50 == 0 else 0):
            with step():
                learner.evaluate()
        between(number, learner)
    return learner.bits(), digest(*bank)


def _train_in_budget(count, seed, folder):
    (swap := folder / "swap").mkdir()
    samples = []

    def between(number, learner):
        if number % 100 == 0:
            snapshots.wait()
        if number % 10 == 0 and number % 100 != 10:  # a save that is under way has files open
            samples.append(_sample(runtime, swap))
        if number % 100 == 0:
            snapshots.save(number, learner.state, background=True)
        if number % 250 == 0:
            in_child(int)  # as a loader does in each epoch

    runtime = runtime_with_room(_ROOM_MIB, swap, "auto")
    with runtime, snugfit.Snapshots(folder / "snapshots") as snapshots:
        bits = _train(count, seed, runtime.step, between)
    stats = runtime.stats()
    assert kernel_peak_bytes() <= stats.budget_bytes
    assert stats.swap_written_bytes
    return bits, stats, samples


def _sample(runtime, swap):
    lines = Path("/proc/self/maps").read_text().splitlines()
    links = [link for link in list(Path("/proc/self/fd").iterdir()) if link.exists()]
    # A swap file that was retired at a fork is closed, and lives on in its mappings.
    mapped = [f"/proc/self/map_files/{line.split()[0]}" for line in lines if str(swap) in line]
    sizes = {}
    for path in (*mapped, *(link for link in links if link.resolve().parent == swap)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            sizes[status.st_ino] = status.st_blocks * 512
    fixed_bytes = runtime._manager.counters().fixed_bytes
    values = fixed_bytes // MIB, len(lines), len(links), sum(sizes.values()) // MIB
    return dict(zip(_NOISE, values, strict=True))
