"""The `card` fixture, which runs a test on the stand-in, and on CUDA or its mock."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import shutil
from pathlib import Path

import pytest

from snugfit.plan.planner import make_plan
from snugfit.units import MIB

AMPLE_MIB = 8000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclasses.dataclass
class Card:
    """Nothing starts before `open`, since neither CUDA nor the stand-in survives a fork."""

    library: Path | None  # the stand-in's allocator
    gpu: object = None
    mock: object = None  # its library's state, once it is open

    @property
    def device(self):
        return "cpu" if self.library else "cuda"

    def open(self, **stand_in):
        from snugfit.memory.cuda.device import Gpu
        from support.stand_in_cuda import StandIn

        if not self.gpu:
            self.prepare_process(**stand_in)
            self.gpu = StandIn(self.library, **stand_in) if self.library else Gpu()
        return self.gpu

    def plain(self, work):
        """What `work(step, device=...)` gives without snugfit."""
        from support.processes import in_child

        def run():
            self.prepare_process()
            for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30)):
                ctypes.CDLL(None).mallopt(option, value)  # page faults would take half of the time
            return work(contextlib.nullcontext, device=self.device)

        return in_child(run)

    def runtime(self, gpu_mib, host_mib=AMPLE_MIB, write_limit="unlimited", **tuning):
        """`host_mib` is room, above what the process has now."""
        import snugfit
        from snugfit.memory.manager import Tuning
        from snugfit.system.limits import resident_bytes

        if host_mib == AMPLE_MIB:
            self.open()
        else:
            self._open_with_steady_memory(host_mib if gpu_mib == "auto" else gpu_mib)
        runtime = snugfit.Runtime(
            resident_bytes() + host_mib * MIB,
            write_limit=write_limit,
            gpu_memory=gpu_mib if gpu_mib == "auto" else gpu_mib * MIB,
        )
        runtime._tuning = Tuning(**{"cools": False} | tuning)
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

    def assert_same_as_plain(self, work, gpu_mib, expected=None, **options):
        expected = expected or self.plain(work)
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

    def _open_with_steady_memory(self, gpu_mib):
        """Using the GPU must take none of the little room that the host is about to be given."""
        from support.budgets import warm_up

        os.environ["CUDA_MODULE_LOADING"] = "EAGER"
        self.open()
        warm_up()
        if self.library:
            self.gpu.allocator.make_resident(gpu_mib * MIB)
            return
        if self.gpu.shares_memory:
            pytest.skip("the host's memory is no tier on this GPU")
        self.gpu.start_libraries()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading them

    def prepare_process(self, total_mib=4000, sharing=None, **_):
        import torch

        from support.mock_card import Processor, is_preloaded, open_card

        gc.freeze()  # or each search for tensors would copy the parent's pages
        torch.set_num_threads(1)
        if not self.library:
            os.environ.update(CUBLAS_WORKSPACE_CONFIG=":16:8", CUBLASLT_WORKSPACE_SIZE="128")
            torch.use_deterministic_algorithms(True)
            if is_preloaded():
                self.mock = open_card(total_mib, is_jetson=sharing is not None)
                self._processor = Processor(self.mock)


def slow_link(trace, machine):
    """A planner for which recomputing pays, whatever the link really is."""
    slow = dataclasses.replace(machine, write_bytes_per_second=1e7, read_bytes_per_second=1e7)
    return make_plan(trace, slow)


def train_narrow(step, **options):
    """Its weights, gradients and optimizer state take 54 MiB, and its activations nothing."""
    import torch

    from support.training import MODELS, train

    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(750, 750) for _ in range(6)))

    MODELS["narrow"] = build, lambda length: torch.randn(length, 750)
    return train(step, "narrow", lengths=(8,) * 3, **options)


def call(name, run, *args, written=False, random=False):
    """As if torch had such a kernel."""
    from snugfit.torch_internals import OperatorInfo, interceptor

    with interceptor().paused():
        kernel = OperatorInfo(name, run, ((0, written),), (), resizes=False, random=random)
        return interceptor().gate(kernel, args, {})


def is_away(tensor):
    import torch

    return torch._C.StorageBase.nbytes(tensor.untyped_storage()) == 0


@pytest.fixture(scope="session")
def allocator_library(tmp_path_factory):
    from snugfit.torch_internals import interceptor
    from support.stand_in_cuda import build_allocator

    interceptor()  # once, and not in each fork. It is off, and runs no operator
    return build_allocator(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def stand_in_card(allocator_library):
    return Card(allocator_library)


@pytest.fixture(params=["stand-in", "cuda"])
def card(request):
    if request.param == "stand-in":
        return request.getfixturevalue("stand_in_card")
    return request.getfixturevalue("cuda_card")


@pytest.fixture
def real_card(cuda_card):
    from support.mock_card import is_preloaded

    if is_preloaded():
        pytest.skip("the mock has neither cuDNN nor fused attention")
    return cuda_card


@pytest.fixture
def mock_card():
    from support.mock_card import is_preloaded

    if not is_preloaded():
        pytest.skip("only `make cuda-mock` has the mock")
    return Card(None)


@pytest.fixture
def cuda_card(request):
    from support.mock_card import is_preloaded

    if not (shutil.which("nvidia-smi") or Path("/etc/nv_tegra_release").exists() or is_preloaded()):
        required = request.config.getoption("--require-cuda")
        (pytest.fail if required else pytest.skip)("there is no CUDA GPU")
    return Card(None)
