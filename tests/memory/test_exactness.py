"""Training under a budget gives plain PyTorch's bits, with swapping really happening."""

import contextlib
import ctypes
import functools
import random

import pytest
import torch

from snugfit.plan.records import Move, Plan
from snugfit.units import KIB, MIB
from support.budgets import digest, kernel_peak_bytes, kernel_written_bytes, runtime_with_room
from support.processes import in_child, run_script
from support.training import assert_same_as_plain, train

SGD, ACCUMULATING = {"optimizer": "sgd"}, {"accumulate": 2, "clip": True}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("convolutional", ACCUMULATING),
        ("transformer", SGD),
        ("recurrent", SGD),
        ("wide", SGD),
        ("wide", ACCUMULATING),
    ],
)
def test_models(name, options):
    stats = assert_same_as_plain(functools.partial(train, name=name, **options)).stats()
    assert stats.steps == 4
    assert stats.swap_read_bytes > 0
    assert stats.exact


def test_autocast():
    assert_same_as_plain(functools.partial(train, name="wide", autocast=True, lengths=(8,) * 2))


@pytest.mark.parametrize(
    "tuning",
    [
        {"jitter_microseconds": 2000},
        {"page_bytes": 16 * KIB},
        {"page_bytes": 64 * KIB},
        {"drive_bytes_per_second": 400_000_000},
    ],
    ids=["random-delays-and-poison", "16k-pages", "64k-pages", "slow-drive"],
)
def test_other_machines(tuning):
    assert_same_as_plain(functools.partial(train, name="wide", lengths=(64,) * 3), **tuning)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("variant", ["foreach", "fused"])
def test_updates_that_take_more_tensors_at_once_than_fit(optimizer, variant):
    options = {"optimizer": optimizer, "clip": True, "lengths": (8,) * 3, variant: True}
    assert_same_as_plain(functools.partial(train, name="wide", **options), 72)


def test_huge_pages_off():
    set_thp_disable = 41
    assert ctypes.CDLL(None).prctl(set_thp_disable, 1, 0, 0, 0) == 0
    assert_same_as_plain(functools.partial(train, name="wide", lengths=(64,) * 3))


def test_a_wrong_plan_costs_only_time():
    def nonsense(trace, machine):
        rng = random.Random(0)

        def moves():
            for storage in rng.choices(range(len(trace.storages)), k=len(trace.operators)):
                layer = rng.randrange(len(trace.operators))
                yield Move(layer, storage, 0, trace.storages[storage].size_bytes)

        return Plan(tuple(moves()), tuple(moves()))

    work = functools.partial(train, name="transformer")
    assert assert_same_as_plain(work, planner=nonsense, jitter_microseconds=200).stats().plans > 0


def test_mkl_has_chosen_its_kernels_before_threads_can_race_for_the_choice():
    """The race is rare, so a variable of MKL's stands in for it: it picks the same rough kernel."""
    source = """
        import contextlib, math, os, snugfit, torch
        with {}:
            os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
            values = torch.linspace(-3, 3, 1000)
            pairs = zip(values.tolist(), values.tanh().tolist())
        print(max(abs(math.tanh(x) - y) for x, y in pairs))
        """
    plain = run_script(source.format("contextlib.nullcontext()"))
    if plain.returncode or float(plain.stdout) < 1e-6:
        pytest.skip("this processor or this build of torch has no such kernel")
    assert float(run_script(source.format("snugfit.Runtime('2GiB')")).stdout) < 1e-6


def test_the_untouched_part_of_a_workspace_is_not_swapped():
    written_bytes = []

    def work(step):
        torch.manual_seed(0)
        layers = torch.nn.LSTM(64, 64, num_layers=6)
        for _ in range(4):
            written_bytes.append(kernel_written_bytes())
            with step():
                layers(torch.randn(128, 96, 64))[0].square().sum().backward()
        return digest(*(weight.grad for weight in layers.parameters()))

    expected = in_child(work, contextlib.nullcontext)
    # A layer's workspace takes 47 MiB, so six of them would not fit.
    with runtime_with_room(280) as runtime:
        assert work(runtime.step) == expected
    assert kernel_written_bytes() - written_bytes[-1] < MIB
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
