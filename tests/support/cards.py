"""The `card` fixture, which runs a test on the stand-in and on CUDA."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from snugfit.plan.planner import make_plan
from snugfit.units import MIB


@dataclasses.dataclass
class Card:
    """Nothing starts before `open`, since neither CUDA nor the stand-in survives a fork."""

    library: Path | None  # the stand-in's allocator
    gpu: object = None

    @property
    def device(self):
        return "cpu" if self.library else "cuda"

    def open(self, **stand_in):
        from snugfit.memory.gpu.device import Gpu
        from support.budgets import warm_up
        from support.stand_in_cuda import StandIn

        if not self.gpu:
            warm_up()
            self._be_deterministic()
            self.gpu = StandIn(self.library, **stand_in) if self.library else Gpu()
        return self.gpu

    def plain(self, work):
        """What `work(step, device=...)` gives without snugfit."""
        from support.processes import in_child

        def run():
            self._be_deterministic()
            return work(contextlib.nullcontext, device=self.device)

        return in_child(run)

    def runtime(self, gpu_mib, host_mib=8000, write_limit="unlimited", **tuning):
        """`host_mib` is room, above what the process has now."""
        import snugfit
        from snugfit.memory.manager import Tuning
        from snugfit.system.limits import resident_bytes

        self.open()
        runtime = snugfit.Runtime(
            resident_bytes() + host_mib * MIB,
            write_limit=write_limit,
            gpu_memory=gpu_mib if gpu_mib == "auto" else gpu_mib * MIB,
        )
        runtime._tuning = Tuning(**tuning)
        return runtime

    @contextlib.contextmanager
    def tight(self, gpu_mib=64, **options):
        """A runtime whose block must move tensors, and must stay within both budgets."""
        from support.budgets import kernel_peak_bytes

        with self.runtime(gpu_mib, **options) as runtime:
            yield runtime
            assert self.gpu.usage().peak_reserved_bytes <= gpu_mib * MIB
            assert kernel_peak_bytes() <= runtime.stats().budget_bytes
        assert runtime.stats().gpu_moved_bytes > 0

    def assert_same_as_plain(self, work, gpu_mib, **options):
        expected = self.plain(work)
        with self.tight(gpu_mib, **options) as runtime:
            assert work(runtime.step, device=self.device) == expected
        assert runtime.stats().exact
        return runtime

    def pattern(self, mib=12, seed=0):
        import torch

        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.rand(mib * MIB // 4, generator=generator, device=self.device)

    def push_out(self, runtime, *tensors):
        """Fills the GPU with new tensors, which pushes every older one out."""
        import torch

        count = runtime._gpu.budget.cap_bytes // (12 * MIB) + 1
        assert [torch.ones(3 * MIB, device=self.device) for _ in range(count)]
        assert all(map(is_away, tensors))

    def _be_deterministic(self):
        import torch

        if not self.library:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
            torch.use_deterministic_algorithms(True)


def slow_link(trace, machine):
    """A planner for which recomputing pays, whatever the link really is."""
    slow = dataclasses.replace(machine, write_bytes_per_second=1e7, read_bytes_per_second=1e7)
    return make_plan(trace, slow)


def is_away(tensor):
    import torch

    return torch._C.StorageBase.nbytes(tensor.untyped_storage()) == 0


@pytest.fixture(scope="session")
def allocator_library(tmp_path_factory):
    from support.stand_in_cuda import build_allocator

    return build_allocator(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def stand_in(allocator_library):
    return Card(allocator_library)


@pytest.fixture(params=["stand-in", "cuda"])
def card(request):
    if request.param == "stand-in":
        return request.getfixturevalue("stand_in")
    if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
        required = request.config.getoption("--require-cuda")
        (pytest.fail if required else pytest.skip)("there is no CUDA GPU")
    return Card(None)
