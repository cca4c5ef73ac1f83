"""Python loads this before a job. It seeds the job, and notes each update of an optimizer."""

import atexit
import gc
import hashlib
import json
import os
import random
import sys
import time

from snugfit.system.imports import after_import

updates, weights, record = [], [], {}


def watch():
    import numpy
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from snugfit.torch_internals import settle_vector_maths

    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    settle_vector_maths()  # or plain PyTorch might not repeat its own bits
    register_optimizer_step_post_hook(note_update)


def note_update(optimizer, *_):
    module = sys.modules.get("snugfit.runtime")
    stats = module.entered_runtime().stats() if module else None
    updates.append((time.perf_counter(), stats.swap_written_bytes if stats else 0))
    if not weights:
        weights.extend(weight for group in optimizer.param_groups for weight in group["params"])
        record["state_bytes"] = 0 if stats else state_bytes(optimizer)
        atexit.register(finish, os.getpid())


def state_bytes(optimizer):
    """Of all weights, and of the optimizer's gradients and state."""
    import torch

    tensors = [item for item in gc.get_objects() if type(item) is torch.nn.Parameter]
    tensors += [weight.grad for weight in weights]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return sum({t.data_ptr(): t.nbytes for t in tensors if torch.is_tensor(t)}.values())


def finish(process):
    from snugfit.system.limits import peak_bytes

    if os.getpid() == process:
        record.update(updates=updates, own_peak_bytes=peak_bytes())
        digest = hashlib.sha256()
        for weight in weights:
            digest.update(weight.detach().float().contiguous().numpy())
        with open(path, "w") as file:
            json.dump(record | {"digest": digest.hexdigest()}, file)


if path := os.environ.pop("BENCHMARK_RECORD", None):  # so not in the job's own children
    watching = after_import("torch", watch)
    watching.__enter__()
