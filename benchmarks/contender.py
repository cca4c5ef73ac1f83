"""One way to run a workload, in a process of its own that takes a turn whenever it is told to."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import json
import os
import pickle
import statistics
import sys
import time
import warnings
from pathlib import Path

_PR_SET_THP_DISABLE = 41

# The share of the activations that `torch.compile` may keep.
_ACTIVATION_MEMORY_BUDGET = 0.3


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    method: str  # plain, tuned, checkpoint, compile, offload, save_on_cpu or snugfit
    budget_mib: int = 0
    drive_mb_per_second: int = 0  # 0 leaves the drive as it is
    whole_tensors: bool = False
    huge_pages: bool = True
    recompute: bool = False
    write_limit: str = "unlimited"
    compute: str = "cpu"
    one_thread: bool = False  # for torch, and one for PoCL
    training: bool = True  # if not, there is no dropout and batch norm keeps its statistics
    cuda: bool = False  # with deterministic algorithms
    gpu_mib: int = 0


def take_one_core_each() -> None:
    """For torch and for PoCL, before either is loaded. Linux would often wake both on one core."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT"), "1"))
    os.environ["POCL_AFFINITY"] = "1"  # which takes the first core
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def serve(workload_name: str, contender: Contender, steps_per_turn: int, trace_path: Path) -> None:
    if not contender.huge_pages:
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    if contender.one_thread:
        take_one_core_each()
    import torch
    from torch.utils.checkpoint import checkpoint

    from benchmarks.architectures import ARCHITECTURES
    from benchmarks.offloader import Offloader
    from benchmarks.small_operators import SMALL_OPERATORS
    from benchmarks.workloads import WORKLOADS
    from snugfit.system.limits import peak_bytes
    from snugfit.torch_internals import settle_vector_maths

    settle_vector_maths()  # or plain PyTorch might not repeat its own bits
    if contender.cuda:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    runtime = _runtime(contender, trace_path) if contender.method == "snugfit" else None
    with runtime or contextlib.nullcontext():
        workload = (WORKLOADS | ARCHITECTURES | SMALL_OPERATORS)[workload_name]()
        workload.model.train(contender.training)
        if contender.cuda:
            workload.model.cuda()
        around = runtime.step if runtime else contextlib.nullcontext
        if contender.method == "checkpoint":
            for block in workload.blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if contender.method == "compile":
            import torch._functorch.config
            import torch._inductor.config

            torch._functorch.config.activation_memory_budget = _ACTIVATION_MEMORY_BUDGET
            torch._inductor.config.fallback_random = True  # so that gradients can be compared
            workload.model.compile()
        if contender.method == "save_on_cpu":
            around = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
        if contender.method == "offload":
            offloader = Offloader(workload.model, contender.drive_mb_per_second * 1e6)
            around = lambda: offloader  # noqa: E731

        gradients: list[float] = []

        def sample_first_gradients(optimizer, *_) -> None:
            parameters = () if gradients else optimizer.param_groups[0]["params"]
            for gradient in (p.grad for p in parameters if p.grad is not None):
                flat = gradient.reshape(-1)
                gradients.extend(flat[:: len(flat) // 8 + 1].tolist())

        workload.optimizer.register_step_pre_hook(sample_first_gradients)
        _reply({})
        for _ in sys.stdin:
            written_before, seconds = _written_bytes(), []
            for _ in range(steps_per_turn):
                batch = workload.next_batch()
                if contender.cuda:
                    batch = {name: tensor.cuda() for name, tensor in batch.items()}
                started = time.perf_counter()
                with around():
                    workload.train(batch)
                if contender.cuda:
                    torch.cuda.synchronize()
                # Transfers must not finish for free while other contenders have their turn.
                while runtime and runtime._manager.counters().transfers:
                    time.sleep(0.001)
                seconds.append(time.perf_counter() - started)
            written_bytes = (_written_bytes() - written_before) // steps_per_turn
            _reply({"seconds": statistics.median(seconds), "written_bytes": written_bytes})

        digest = hashlib.sha256(torch.get_rng_state().numpy())
        for tensor in workload.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().reshape(-1).numpy())
        fixed_bytes = runtime._manager.counters().fixed_bytes if runtime else 0
        gpu_peak_bytes = torch.cuda.max_memory_reserved() if contender.cuda else 0
    outcome = {
        "digest": digest.hexdigest(),
        "gradients": gradients,
        "gpu_peak_bytes": gpu_peak_bytes,
    }
    if runtime and (sharing := runtime._compute.sharing):
        share = sharing.device_flops / sharing.flops
        outcome |= {"device_share": share, "copied_bytes": sharing.moved_bytes}
    _reply(outcome | {"peak_bytes": peak_bytes(), "fixed_bytes": fixed_bytes})


def _runtime(contender: Contender, trace_path: Path):
    import snugfit
    from snugfit.memory.manager import Tuning
    from snugfit.plan.planner import make_plan

    def planner(trace, machine):
        trace_path.write_bytes(pickle.dumps((trace, machine)))
        return make_plan(trace, machine, whole_tensors=contender.whole_tensors)

    warnings.filterwarnings("ignore", "Swapping writes|.*runs in tiles|Heavy operators")
    runtime = snugfit.Runtime(
        contender.budget_mib * 2**20 or "auto",
        write_limit=contender.write_limit,
        compute=contender.compute,
        gpu_memory=contender.gpu_mib * 2**20 or None,
    )
    speed = contender.drive_mb_per_second * 10**6
    runtime._tuning = Tuning(
        planner=planner, drive_bytes_per_second=speed, recompute=contender.recompute
    )
    return runtime


def _written_bytes() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["write_bytes"])


def _reply(message: dict) -> None:
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    name, fields, steps, path = sys.argv[1:]
    serve(name, Contender(**json.loads(fields)), int(steps), Path(path))
