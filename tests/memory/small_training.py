"""Each way of making room, with so little arithmetic that an emulated processor can run it.

`make arm` names this file. `make test` has larger tests of the same, and does not collect it.
"""

import contextlib

import torch
from torch import nn

from support.budgets import crowd_out, digest, kernel_peak_bytes, runtime_with_room, swap_out, tight
from support.chains import assert_recomputed_as_plain, chain, train_chain
from support.processes import in_child
from support.training import assert_same_as_plain


def test_swapping_a_model_in_the_middle_of_each_step():
    def work(step):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Dropout(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(8 * 30 * 30, 10))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            with step():
                loss = nn.functional.cross_entropy(
                    model(torch.randn(4, 3, 32, 32)), torch.arange(4)
                )
                assert [torch.zeros(2**20) for _ in range(32)]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return digest(*model.state_dict().values(), torch.get_rng_state())

    assert assert_same_as_plain(work, 112).stats().swap_read_bytes > 0


def test_recomputing():
    assert_recomputed_as_plain(
        lambda step: train_chain(step, lambda weight: chain(weight, torch.relu), steps=2)
    )


def test_tiling():
    """Vector and scalar code may round `sin` differently, and vectors differ by processor."""

    def work(step):
        with step():
            large = torch.full((10_000_003,), 0.7)
            return digest(*large.mul(3).sin_().split(2**19))

    expected = in_child(work, contextlib.nullcontext)
    with runtime_with_room(72) as runtime:
        assert work(runtime.step) == expected
    assert runtime.stats().tiled_ops > 0
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes


def test_a_mapped_file_keeps_what_was_written_to_it(tmp_path):
    """The page tables tell which of its pages may be dropped."""
    path, count = tmp_path / "weights", 2_000_001
    in_child(lambda: torch.save([torch.arange(count), torch.arange(count)], path))
    with tight() as runtime:
        written, untouched = torch.load(path, mmap=True)
        written.numpy()[::50_000] = -1
        assert untouched.sum() == count * (count - 1) // 2
        written[1::50_000] = -2
        crowd_out(runtime)
        expected = torch.arange(count)
        assert torch.equal(untouched, expected)
        expected[::50_000], expected[1::50_000] = -1, -2
        swap_out(runtime, written)
        assert torch.equal(written, expected)
