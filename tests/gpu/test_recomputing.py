"""A recomputation on a GPU gives the bits of the first run, and changes nothing else."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from snugfit.torch_internals import read_switches, switched
from support.budgets import digest
from support.cards import is_away, slow_link
from support.chains import chain, saved_inputs
from support.processes import in_child


def assert_recomputed_as_plain(card, forward, between=None, steps=2):
    def work(step, device):
        torch.manual_seed(0)
        weight, seen = card.pattern(2).requires_grad_(), []
        for _ in range(steps):
            with step():
                result = forward(weight)
                seen.append(between and between(weight, result))
                result.sum().backward()
                del result
                weight.data.sub_(weight.grad, alpha=0.1)
        return seen, digest(weight, torch.rand(4, device=device))

    assert card.assert_same_as_plain(work, 48, planner=slow_link).stats().recomputed_ops > 0


LINKS = {
    "the GPU's dropout": lambda value: torch.native_dropout(value, 0.1, True)[0].sin(),
    "rrelu": lambda value: torch.rrelu(value - 0.3, training=True),
    "in place": lambda value: nn.functional.silu((value * 1.5).add_(value), inplace=True),
    "views": lambda value: value.view(1024, -1).t()[:, :].sin().reshape(-1),
    "checkpoint": lambda value: checkpoint(torch.cos, value.sin(), use_reentrant=False),
}


@pytest.mark.parametrize("link", LINKS)
def test_links(card, link):
    links = 22 if link in ("in place", "views") else 14  # these save less
    assert_recomputed_as_plain(card, lambda weight: chain(weight, LINKS[link], links))


def test_a_users_generator_and_running_statistics_end_as_they_would(card):
    own = {}

    def link(value):
        noise = torch.empty_like(value).uniform_(generator=own["generator"])
        return own["norm"]((value * noise).view(16, 64, -1)).view(-1)

    def forward(weight):
        own["generator"] = torch.Generator(weight.device).manual_seed(1)
        own["norm"] = nn.BatchNorm1d(64, device=weight.device)
        own["earlier"] = own.get("now")
        own["now"] = own["generator"], own["norm"]
        return chain(weight, link, 12)

    def earlier_state(*_):
        generator, norm = own["earlier"] or own["now"]
        return digest(generator.get_state(), *norm.buffers())

    assert_recomputed_as_plain(card, forward, earlier_state, steps=3)


def on_a_thread(weight):
    (thread := threading.Thread(target=weight.data.mul_, args=(0.5,))).start()
    thread.join()


WRITERS = {
    "an operator": lambda weight: weight.data.mul_(0.5),
    "another thread": on_a_thread,
    "its storage": lambda weight: weight.untyped_storage().fill_(1),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_input_changes_before_the_recomputation(card, writer):
    def between(weight, result):
        WRITERS[writer](weight)

    assert_recomputed_as_plain(card, lambda weight: chain(weight * 1.1), between)


def test_reaching_into_a_node(card):
    dropped = []

    def between(weight, result):
        saved = [node._saved_self for node in saved_inputs(result)]
        dropped.extend(map(is_away, saved))
        return [digest(tensor[::999]) for tensor in saved[::3]]

    assert_recomputed_as_plain(card, chain, between)
    assert any(dropped)


def test_a_convolution_whose_algorithm_won_a_contest_is_not_recomputed(card):
    def recomputations(is_contested):
        torch.backends.cudnn.benchmark = is_contested
        with card.tight(48, planner=slow_link) as runtime:
            images = card.pattern(2).view(8, 4, 128, 128)
            weight = torch.ones(4, 4, 1, 1, device=card.device, requires_grad=True)
            for _ in range(2):
                with runtime.step():
                    chain(images, lambda value: torch.conv2d(value, weight)).sum().backward()
        return runtime.stats().recomputed_ops

    assert in_child(recomputations, False) > 0
    assert in_child(recomputations, True) == 0


def test_cudas_settings_are_put_as_they_were_and_back():
    before = read_switches("cuda")
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.use_deterministic_algorithms(True)
    after = read_switches("cuda")
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 5
    with switched("cuda", before):
        assert read_switches("cuda") == before
    assert read_switches("cuda") == after
