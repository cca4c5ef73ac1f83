"""One way to run a workload, in a process of its own that takes a step whenever it is told to."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import resource
import sys
import time
import warnings
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>

# The share of the activations that `torch.compile` may keep.
_ACTIVATION_MEMORY_BUDGET = 0.3


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    method: str  # plain, checkpoint, compile, offload or snugfit
    budget_mib: int = 0
    # How many steps run before malloc is tuned. Tuning inflates the peak, so that is taken in them.
    tuned_after: int | None = None
    write_limit: str = "unlimited"
    drive_mb_per_second: int = 0  # 0 leaves the drive as it is
    whole_tensors: bool = False
    cools: bool = True
    compute: str = "cpu"
    one_thread: bool = False  # for torch, and one for PoCL


def tune_malloc() -> None:
    """As `MALLOC_MMAP_MAX_=0` and a huge `MALLOC_TRIM_THRESHOLD_`: freed pages are kept."""
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1)):
        raise OSError("this C library's malloc cannot be tuned")


def take_one_core_each() -> None:
    """For torch and for PoCL, before either is loaded. Linux would often wake both on one core."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT"), "1"))
    os.environ["POCL_AFFINITY"] = "1"  # which takes the first core
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def serve(workload_name: str, contender: Contender, growth: float) -> None:
    if contender.one_thread:
        take_one_core_each()
    import torch

    from benchmarks.architectures import ARCHITECTURES
    from benchmarks.small_operators import SMALL_OPERATORS
    from benchmarks.workloads import WORKLOADS
    from snugfit.system.limits import peak_bytes
    from snugfit.torch_internals import settle_vector_maths

    settle_vector_maths()  # or plain PyTorch might not repeat its own bits
    torch.manual_seed(0)
    runtime = _runtime(contender) if contender.method == "snugfit" else None
    with runtime or contextlib.nullcontext():
        workload = (WORKLOADS | ARCHITECTURES | SMALL_OPERATORS)[workload_name]()
        workload.growth = growth
        peer, untuned_peak_bytes = _apply_peer(contender, workload), 0
        for step, _ in enumerate(sys.stdin):
            if step == contender.tuned_after:
                untuned_peak_bytes = peak_bytes() if step else 0
                tune_malloc()
                if contender.method == "offload":
                    peer.reads_into_heap = True
            batch = workload.next_batch()
            started = time.perf_counter()
            with runtime.step() if runtime else peer:
                workload.train(batch)
            # Transfers must not finish for free while other contenders have their turn.
            while runtime and runtime._manager.counters().transfers:
                time.sleep(0.001)
            seconds = time.perf_counter() - started
            peak = untuned_peak_bytes or peak_bytes()
            _reply({"seconds": seconds, "peak_bytes": peak, "totals": _totals(runtime)})
        outcome = {"digest": workload.digest()}
    if runtime and (sharing := runtime._compute.sharing):
        share = sharing.device_flops / sharing.flops
        outcome |= {"device_share": share, "copied_bytes": sharing.moved_bytes}
    _reply(outcome | {"peak_bytes": untuned_peak_bytes or peak_bytes()})


def _apply_peer(contender: Contender, workload) -> contextlib.AbstractContextManager:
    """Changes the model as the method needs, and returns what wraps each step."""
    if contender.method == "checkpoint":
        workload.checkpoint_blocks()
    if contender.method == "compile":
        import torch._functorch.config

        torch._functorch.config.activation_memory_budget = _ACTIVATION_MEMORY_BUDGET
        workload.model.compile()
    if contender.method == "offload":
        from benchmarks.offloader import Offloader

        return Offloader(workload.model)
    return contextlib.nullcontext()


def _runtime(contender: Contender):
    import snugfit
    from snugfit.memory.manager import Tuning
    from snugfit.plan.planner import make_plan

    warnings.filterwarnings("ignore", "Swapping writes|.*runs in tiles|Heavy operators")
    runtime = snugfit.Runtime(
        contender.budget_mib * 2**20 or "auto",
        write_limit=contender.write_limit,
        compute=contender.compute,
    )
    runtime._tuning = Tuning(
        planner=functools.partial(make_plan, whole_tensors=contender.whole_tensors),
        drive_bytes_per_second=contender.drive_mb_per_second * 10**6,
        cools=contender.cools,
    )
    return runtime


def _totals(runtime) -> dict[str, int]:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    stats = runtime.stats() if runtime else None
    return {
        "written_bytes": int(fields["write_bytes"]),
        "page_faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
        "plans": stats.plans if stats else 0,
        "recomputed_ops": stats.recomputed_ops if stats else 0,
    }


def _reply(message: dict) -> None:
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    name, fields, growth = sys.argv[1:]
    serve(name, Contender(**json.loads(fields)), float(growth))
