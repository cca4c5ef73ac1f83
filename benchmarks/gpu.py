"""Races on a CUDA GPU. The weights are random, so that no network is needed."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import snugfit
from benchmarks.race import ContenderFailedError
from benchmarks.workloads import WORKLOADS
from snugfit.memory.cuda.device import cuda_problem
from snugfit.memory.manager import Tuning
from snugfit.plan.planner import make_plan
from snugfit.units import MIB

# With eight times the batch, a large card has more to do than the host that feeds it.
CASES = {"R": ("R", 1), "D": ("D", 1), "S": ("S", 1), "Rx8": ("R", 8), "Dx8": ("D", 8)}

SWAPPING = "whole-tensor swapping"

_WARM_UP_STEPS = 5
_AMPLE_MIB = 40_000
_MODELS = "resnet", "distilbert", "llama"
_PRELOADED = [__name__, "peft", *(f"transformers.models.{m}.modeling_{m}" for m in _MODELS)]


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str  # plain, checkpointing, save_on_cpu, `SWAPPING` or snugfit
    budget_mib: int = 0


def race_on_gpu(case: str, turns: int) -> list[dict]:
    """One at a time, since the card may be small. One that does not fit has a `failure`."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the other check does not survive a fork
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if problem := cuda_problem():
        raise ContenderFailedError(f"it needs a CUDA GPU, and {problem}")
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(_PRELOADED)

    def run(*fields) -> dict:
        with ProcessPoolExecutor(1, forks) as process:
            return process.submit(measure, case, Contender(*fields), turns).result()

    if "failure" in (plain := run("plain")):
        raise ContenderFailedError(f"plain PyTorch does not fit: {plain['failure']}")
    peak_mib = plain["peak_bytes"] // MIB
    records = [plain, run("checkpointing"), run("save_on_cpu"), run("snugfit", 2 * peak_mib)]
    for budget_mib in (peak_mib // 2, peak_mib // 4):
        records += run(SWAPPING, budget_mib), run("snugfit", budget_mib)
    return records


def host_seconds(case: str, turns: int) -> list[dict]:
    """On the mock, where kernels take no time. Each round has plain steps, and then snugfit's."""
    from support.mock_card import is_preloaded, open_card

    if not is_preloaded():
        raise ContenderFailedError("it needs the mock: run `make bench-cuda-mock`")
    if not torch.cuda.is_initialized():
        open_card(_AMPLE_MIB)
    workload = WORKLOADS[case](pretrained=False)
    batch = {key: tensor.cuda() for key, tensor in workload.next_batch().items()}
    workload.model.cuda()

    def median_seconds(step) -> float:
        seconds = []
        for _ in range(4 * _WARM_UP_STEPS):
            started = time.perf_counter()
            with step():
                workload.train(batch)
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds[_WARM_UP_STEPS:])

    plain, ample = [], []
    for _ in range(turns):
        plain.append(median_seconds(contextlib.nullcontext))
        with snugfit.Runtime(gpu_memory=_AMPLE_MIB * MIB) as runtime:
            ample.append(median_seconds(runtime.step))
    return [{"label": "plain", "seconds": plain}, {"label": "snugfit", "seconds": ample}]


def measure(case: str, contender: Contender, turns: int) -> dict:
    record = dataclasses.asdict(contender) | {"gpu": torch.cuda.get_device_name()}
    try:
        return record | _train(*CASES[case], contender, turns)
    except torch.OutOfMemoryError as error:
        return record | {"failure": str(error)}


def _train(name: str, scale: int, contender: Contender, turns: int) -> dict:
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    workload, step, runtime = WORKLOADS[name](scale, pretrained=False), contextlib.nullcontext, None
    if contender.label == "checkpointing":
        workload.checkpoint_blocks()
    elif contender.label == "save_on_cpu":
        step = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
    elif contender.budget_mib:
        runtime = _runtime(contender)
        step = runtime.step

    batch, seconds, totals = workload.next_batch(), [], []
    with runtime or contextlib.nullcontext():
        workload.model.cuda()
        batch = {key: tensor.cuda() for key, tensor in batch.items()}
        for _ in range(_WARM_UP_STEPS + turns):
            started = time.perf_counter()
            with step():
                workload.train(batch)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
            totals.append(runtime.stats() if runtime else None)
        record = {"peak_bytes": torch.cuda.max_memory_reserved(), "digest": workload.digest()}
    if runtime:
        first, last = totals[_WARM_UP_STEPS - 1], totals[-1]
        for key in ("gpu_moved_bytes", "recomputed_ops"):
            record[key] = (getattr(last, key) - getattr(first, key)) / turns
        record |= {"plans": last.plans, "exact": last.exact}
    return record | {"seconds": seconds[-turns:], "warm_up_seconds": seconds[:-turns]}


def _runtime(contender: Contender) -> snugfit.Runtime:
    runtime = snugfit.Runtime(write_limit="unlimited", gpu_memory=contender.budget_mib * MIB)
    if contender.label == SWAPPING:
        planner = functools.partial(make_plan, whole_tensors=True)
        runtime._tuning = Tuning(planner=planner, recompute=False)
    return runtime
