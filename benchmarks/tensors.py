"""How much of plain PyTorch's peak is tensors, and how many operators a step has."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

# malloc returns a block of this size as soon as it is freed, so the peak has no fragmentation.
_NO_SPARE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(2**14)}


def measure_tensors(workload: str) -> dict:
    """The imports are what stays resident once the model is deleted. The rest are tensors."""
    command = [sys.executable, "-m", __name__, workload]
    return json.loads(subprocess.check_output(command, env=os.environ | _NO_SPARE_BLOCKS))


def _measure(name: str) -> dict:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from benchmarks.small_operators import SMALL_OPERATORS
    from snugfit.system.limits import peak_bytes

    class Counter(TorchDispatchMode):
        operators = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            # Autograd calls `detach` on what it saves only while a mode is active.
            self.operators += operator is not torch.ops.aten.detach.default
            return operator(*args, **kwargs or {})

    workload = SMALL_OPERATORS[name]()
    workload.step()  # makes the optimizer's state
    with Counter() as counter:
        workload.step()
    del workload
    gc.collect()
    import_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    sizes = {"import_bytes": import_bytes, "tensor_bytes": peak_bytes() - import_bytes}
    return sizes | {"operators": counter.operators}


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
