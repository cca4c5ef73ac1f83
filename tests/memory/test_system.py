"""What snugfit assumes of the kernel, and what other libraries assume of its errors."""

import pickle
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.system import kernel
from support.budgets import kernel_peak_bytes, runtime_with_room

# As gVisor has them, and worse.
SANDBOXES = {
    "count mapped pages": ("statm", lambda text: b" ".join([*text.split()[:2], b"0 0 0 0 0"])),
    "count resident memory": ("statm", lambda text: b"5709 4060 0 0 0 0 0"),
    "report peak memory": ("status", lambda text: text.replace(b"VmHWM", b"")),
}


@pytest.mark.parametrize("lack", SANDBOXES)
def test_a_kernel_that_counts_otherwise_is_refused(lack, monkeypatch):
    def read_bytes(path):
        return change(original(path)) if path == Path("/proc/self", name) else original(path)

    (name, change), original = SANDBOXES[lack], Path.read_bytes
    kernel.problem_with_kernel.cache_clear()
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(snugfit.SnugfitError, match=f"does not {lack}.*gVisor"):
        snugfit.Runtime().__enter__()
    monkeypatch.undo()
    kernel.problem_with_kernel.cache_clear()
    with snugfit.Runtime() as runtime:
        assert runtime.stats().peak_bytes > 0


def halving(catches):
    def find(attempt, size=64):
        try:
            return attempt(size)
        except RuntimeError as error:
            if not catches(error):
                raise
        return find(attempt, size // 2)

    return find


def as_accelerate_does(error):
    from accelerate.utils.memory import should_reduce_batch_size

    return should_reduce_batch_size(error)


def as_lightning_does(error):
    return len(error.args) == 1 and "DefaultCPUAllocator: can't allocate memory" in error.args[0]


CATCHES = {
    "words": lambda error: "out of memory" in str(error),
    "class": lambda error: isinstance(error, torch.cuda.OutOfMemoryError),
    "accelerate": as_accelerate_does,
    "lightning": as_lightning_does,
}


@pytest.mark.parametrize("catch", CATCHES)
@pytest.mark.parametrize("make", [torch.randn, lambda size: torch.UntypedStorage(4 * size)])
def test_a_loop_that_halves_the_batch_finds_one_that_fits(catch, make):
    def attempt(size):
        with runtime.step():
            make(size * 2**20)
        return size

    as_accelerate_does(None)
    with runtime_with_room(100) as runtime:
        assert halving(CATCHES[catch])(attempt) == 16
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes


def test_the_error_reads_plainly_and_can_be_pickled():
    with runtime_with_room(64), pytest.raises(snugfit.BudgetError) as caught:
        torch.randn(2**26)
    assert str(caught.value).endswith("Raise memory or use a smaller batch.")
    assert pickle.loads(pickle.dumps(caught.value)).minimum_bytes == caught.value.minimum_bytes
