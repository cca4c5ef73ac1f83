"""On a GPU that shares the host's memory, `memory` alone covers both."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snugfit
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import digest
from support.chains import chain
from support.processes import in_child


def work(step, device):
    torch.manual_seed(0)
    weight = torch.rand(MIB, device=device).requires_grad_()
    for _ in range(4):
        with step():
            chain(weight, links=100).sum().backward()
    return digest(weight.grad)


@pytest.mark.parametrize("starts", ["before the block", "in the block"])
def test_memory_covers_the_gpu_with_no_second_argument(mock_card, starts):
    expected = mock_card.plain(work)
    mock_card.prepare_process(total_mib=4000, sharing=False)
    if starts == "before the block":
        torch.cuda.init()
    address = torch.Tensor.data_ptr
    with snugfit.Runtime(resident_bytes() + 300 * MIB, write_limit="unlimited") as runtime:
        assert (
            torch.cuda.is_initialized() == bool(runtime.stats().gpu) == (starts != "in the block")
        )
        assert work(runtime.step, "cuda") == expected
        assert mock_card.mock.peak_bytes <= runtime.stats().budget_bytes
    assert runtime.stats().gpu_moved_bytes > 0
    assert torch.Tensor.data_ptr is address


@pytest.mark.filterwarnings("error")
def test_what_passes_no_gate_has_room_while_memory_is_ample(mock_card):
    mock_card.prepare_process(total_mib=4000, sharing=False)
    with snugfit.Runtime(resident_bytes() + 1000 * MIB), ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        values = torch.ones(8 * MIB, device="cuda")
        assert torch.func.grad(lambda x: (x * x).sum())(values)[0].item() == 2
        assert older.submit(lambda: torch.ones(4 * MIB).cuda()).result().sum().item() == 4 * MIB
        assert torch.UntypedStorage(32 * MIB, device="cuda").nbytes() == 32 * MIB


@pytest.mark.parametrize("spare_mib", [0, 100, 300, 600])
def test_a_warm_up_allocation_takes_nothing(mock_card, spare_mib):
    mock_card.prepare_process(total_mib=4000, sharing=False)
    with snugfit.Runtime(memory := resident_bytes() + 1000 * MIB):
        torch.ones(4, device="cuda")
        torch.empty(memory - spare_mib * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.max_memory_reserved() < 100 * MIB


def test_a_card_with_memory_of_its_own_is_left_alone(mock_card):
    def gpu_in_stats():
        mock_card.prepare_process()
        with snugfit.Runtime() as runtime, runtime.step():
            torch.ones(4, device="cuda")
        return runtime.stats().gpu

    assert in_child(gpu_in_stats) == ""


def test_the_driver_refuses_before_the_budget_does(mock_card):
    mock_card.open(total_mib=100, sharing=False)
    mock_card.mock.used_bytes += 40 * MIB  # by another program
    with mock_card.runtime("auto") as runtime:
        tensors = [mock_card.pattern(seed=seed) for seed in range(12)]
        assert all(torch.equal(t, mock_card.pattern(seed=seed)) for seed, t in enumerate(tensors))
        assert runtime._gpu.launcher.retries > 0
        tensors.clear()
