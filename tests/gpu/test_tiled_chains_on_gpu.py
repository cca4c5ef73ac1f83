"""Chains on a GPU have plain PyTorch's bits, though their tiles and inputs may be evicted."""

import functools
import random
import warnings

import pytest
import torch
from torch.nn import functional

from snugfit.units import MIB
from support.budgets import digest
from support.cards import slow_link
from support.processes import in_child
from support.random_chains import count_successes, every_chain, random_training


@pytest.mark.parametrize("first", [0, 4])
def test_random_chains_with_stray_accesses(card, first, monkeypatch):
    def chained(seed):
        options, successes = random.Random(seed), count_successes(monkeypatch)
        room_bytes, kept_share = options.choice((None, 6 * MIB)), options.choice((0, 0.4, 0.8))
        on_card = card.runtime(34 if seed % 2 else 400)
        with every_chain(seed % 3 > 0, room_bytes, kept_share, on_card) as runtime:
            return random_training(seed, runtime.step, card.device), list(successes.values())

    warnings.simplefilter("ignore")
    totals = []
    for seed in range(first, first + 4):
        actual, used = in_child(chained, seed)
        assert actual == card.plain(functools.partial(random_training, seed)), seed
        totals.append(used)
    assert min(map(sum, zip(*totals, strict=True))) > 2


def test_a_loss_over_many_classes_is_planned_in_tiles(card):
    def work(step, device):
        torch.manual_seed(0)
        head, state = torch.nn.Linear(64, 8192).to(device), card.pattern(12)
        for _ in range(5):
            with step():
                hidden = torch.randn(768, 64, device=device).tanh()
                targets = torch.randint(8192, [768], device=device)
                functional.cross_entropy(head(hidden) * 0.5, targets).backward()
                state.neg_()
        return digest(head.weight.grad, state)

    runtime = card.assert_same_as_plain(work, 90, planner=slow_link)
    assert runtime.stats().tiled_ops > 0
