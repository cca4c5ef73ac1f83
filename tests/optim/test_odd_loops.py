"""Loops that give torch's bits or a refusal, and never something else."""

import pytest
import torch
import torch._dynamo  # optimizers import it on first use
from torch import nn

from snugfit import SnugfitError, optim
from support.budgets import digest

INPUTS = torch.arange(20.0).view(5, 4).sin()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def learn(optimizer, loss, **zeroing):
    for _ in range(3):
        loss().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(**zeroing)
    return digest(*(weight for group in optimizer.param_groups for weight in group["params"]))


def a_gradient_that_backward_still_needs(kinds):
    model, shift = network(), nn.Parameter(torch.ones(5, 4))
    optimizer = kinds.SGD([*model.parameters(), shift], 0.1, 0.9, nesterov=True, foreach=True)
    return learn(optimizer, lambda: model(INPUTS[None]) + shift[None])


def weights_that_share_their_memory(kinds):
    model = network()
    model[2].weight.data = model[0].weight.data.t()
    return learn(kinds.SGD(model.parameters(), 0.1), lambda: model(INPUTS))


def a_weight_that_is_listed_twice(kinds):
    model = network()
    return learn(kinds.AdamW([*model.parameters(), model[0].weight]), lambda: model(INPUTS))


def sparse_gradients_that_are_zeroed(kinds):
    torch.manual_seed(0)
    table = nn.Embedding(10, 4, sparse=True)
    optimizer = kinds.SGD(table.parameters(), 0.1, 0.9)
    return learn(optimizer, lambda: table(torch.tensor([1, 2, 1])), set_to_none=False)


def a_lazy_layer(kinds):
    torch.manual_seed(0)
    layer = nn.LazyLinear(4)
    return learn(kinds.Adam(layer.parameters()), lambda: layer(INPUTS))


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize(
    "loop",
    [
        a_gradient_that_backward_still_needs,
        weights_that_share_their_memory,
        a_weight_that_is_listed_twice,
        sparse_gradients_that_are_zeroed,
        a_lazy_layer,
    ],
)
def test_the_same_bits(loop):
    assert loop(optim) == loop(torch.optim)


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda model, _: model[0].weight.data.mul_(0.99), "cannot be changed"),
        (lambda model, _: model[0].weight.detach()[-1].zero_(), "cannot be changed"),
        (lambda model, _: model(INPUTS), "Linear cannot run"),
        (lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()), "followed by"),
        (lambda model, _: optim.SGD(model.parameters()), "followed by"),
    ],
)
def test_what_comes_between_backward_and_step_is_refused(between, cause):
    def step():
        model(INPUTS).sum().backward()
        between(model, optimizer)
        optimizer.step()

    optimizer = optim.AdamW((model := network()).parameters())
    with pytest.raises(SnugfitError, match=cause):
        step()
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_spent_gradient_has_norms_and_no_memory_to_share():
    models = network(), network()
    optimizer = optim.SGD(models[0].parameters())
    for model in models:
        model(INPUTS).sum().backward()
    optimizer.step()
    ours, theirs = (
        [weight.grad for weight in model.share_memory().parameters()] for model in models
    )
    torch.testing.assert_close(torch._foreach_norm(ours), torch._foreach_norm(theirs))
