"""Updates inside backward, against torch's own optimizers in the usual order."""

import copy
import gc
import weakref

import pytest
import torch
import torch._dynamo  # optimizers import it on first use
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit import optim
from support.budgets import digest
from support.copies import copy_by


class Network(nn.Module):
    """With a tied weight, a layer that is used twice, and one that some steps leave out."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.twice, self.sometimes = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head.weight = self.embedding.weight

    def forward(self, step=0):
        tokens = torch.arange(step, step + 12)
        hidden = self.twice(self.twice(self.embedding(tokens)).tanh())
        hidden = self.sometimes(hidden) if step % 2 else hidden
        return nn.functional.cross_entropy(self.head(hidden), tokens + 1)


def start(kind=optim.AdamW, **options):
    torch.manual_seed(0)
    model = Network()
    biases, weights = ([w for w in model.parameters() if w.ndim == n] for n in (1, 2))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.03}]
    return model, kind(groups, **{"lr": 0.01} | options)


def learn(model, optimizer, steps=range(5), set_to_none=True, schedule=None):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        if schedule:
            schedule.step()
    return digest(*model.parameters())


VARIANTS = [
    ("AdamW", {}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"foreach": True, "amsgrad": True}),
    ("AdamW", {"lr": torch.tensor(0.01)}),
    ("Adam", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]


def test_the_bits_are_torchs():
    @settings(max_examples=30)
    @given(st.sampled_from(VARIANTS), st.booleans(), st.booleans())
    def check(variant, set_to_none, in_backward):
        name, options = variant
        results = []
        for module, more in ((torch.optim, {}), (optim, {"in_backward": in_backward})):
            model, optimizer = start(getattr(module, name), **copy.deepcopy(options), **more)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
            results.append(learn(model, optimizer, range(5), set_to_none, schedule))
        assert results[0] == results[1]

    check()


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_each_gradient_is_freed_before_the_next_is_made(kind):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    storages, alive = [], []

    def note(gradient):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(gradient.untyped_storage()))

    for weight in model.parameters():
        weight.register_hook(note)
    optimizer = kind(model.parameters())
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    assert alive == [0, 0, 0, 0]


def test_a_closure_and_the_hooks_run_once_a_step():
    model, optimizer = start()
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        optimizer.zero_grad()
        (loss := model(len(calls) // 2)).backward()
        return loss

    assert all(optimizer.step(closure) > 0 for _ in range(5))
    assert calls == ["closure", "after"] * 5
    assert digest(*model.parameters()) == learn(*start(torch.optim.AdamW))


def test_state_goes_to_torchs_optimizer_and_back():
    model, optimizer = start()
    for steps, kind in ((range(2), torch.optim.AdamW), (range(2, 4), optim.AdamW)):
        learn(model, optimizer, steps)
        saved = model.state_dict(), optimizer.state_dict()
        model, optimizer = start(kind, lr=1.0)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    assert learn(model, optimizer, [4]) == learn(*start(torch.optim.AdamW))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "snapshot"])
def test_a_copy_goes_on_alike(kind, way, tmp_path):
    model, optimizer = start(kind)
    learn(model, optimizer, range(3))
    other = copy_by(way, model, optimizer, lambda: start(kind), tmp_path)
    before = digest(*other[0].parameters())
    other[0](3).backward()
    assert digest(*other[0].parameters()) != before
    other[1].step()
    assert digest(*other[0].parameters()) == learn(model, optimizer, [3])


def test_weights_that_are_thawed_or_added_later_are_trained():
    results = []
    for kind in (torch.optim.AdamW, optim.AdamW):
        torch.manual_seed(0)
        model = Network()
        model.twice.requires_grad_(False)
        optimizer = kind([*model.twice.parameters(), *model.sometimes.parameters()])
        learn(model, optimizer, [0, 1])
        model.twice.requires_grad_(True).zero_grad()
        model.head.zero_grad()
        optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.1})
        results.append(learn(model, optimizer))
    assert results[0] == results[1]


def test_a_weight_serves_its_latest_optimizer_and_none_that_is_gone():
    model, earlier = start(optim.SGD, lr=100.0)
    optimizer = optim.AdamW(model.parameters())
    plain = start(torch.optim.SGD)[0]
    expected = learn(plain, torch.optim.AdamW(plain.parameters()))
    assert learn(model, optimizer) == expected
    del earlier, optimizer
    gc.collect()
    model().backward()
    assert digest(*model.parameters()) == expected


def test_the_norm_can_be_logged_and_the_model_converted():
    norms = []
    for kind in (torch.optim.AdamW, optim.AdamW, optim.Adafactor):
        model, optimizer = start(kind)
        model().backward()
        total = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        norms.append(torch.stack([total, model.twice.weight.grad.data.norm(2)]))
        assert model.double().twice.weight.grad.dtype is torch.float64
    assert torch.equal(norms[0], norms[1])
    torch.testing.assert_close(norms[0], norms[2])


def _scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    model.zero_grad()
    scaler.scale(model(1)).backward()
    scaler.step(optimizer)


MISUSES = {
    "accumulated": lambda model, _: model().backward(),
    "clipped": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
    "clipped ": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1),
    "cannot be given": lambda model, _: model.twice.bias.grad.isfinite(),
    "followed by step": lambda _, optimizer: optimizer.zero_grad(),
    "followed by step\\(": lambda model, _: (model.zero_grad(), model().backward()),
    "discarded": lambda model, optimizer: (model.twice.zero_grad(), optimizer.step()),
    "before backward": lambda _, o: (o.param_groups[1].update(lr=1), o.step()),
    "frees its gradient": lambda m, o: (o.step(), _scaled(m, o)),
    "frees its": lambda model, _: torch.optim.SGD(model.parameters()).step(),
}


def test_what_cannot_be_honoured_is_refused():
    for message, misuse in MISUSES.items():
        model, optimizer = start()
        model().backward()
        with pytest.raises(snugfit.SnugfitError, match=f"{message}.*in_backward=False"):
            misuse(model, optimizer)


def test_with_gradients_kept_accumulating_and_clipping_are_torchs():
    results = []
    for model, optimizer in (start(torch.optim.AdamW), start(in_backward=False)):
        model(0).backward()
        model(1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        results.append(learn(model, optimizer))
    assert results[0] == results[1]


def test_after_an_error_in_backward_a_step_does_what_torchs_would():
    def fail(*_):
        raise KeyError

    results = []
    for kind in (torch.optim.AdamW, optim.AdamW):
        model, optimizer = start(kind)
        with model.twice.register_full_backward_hook(fail), pytest.raises(KeyError):
            model(1).backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(learn(model, optimizer))
    assert results[0] == results[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_again_on_the_old_weights(reentrant):
    results = []
    for kind in (torch.optim.SGD, optim.SGD):
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(3))
        optimizer = kind((model := nn.Sequential(*layers)).parameters(), 0.5)
        hidden = torch.randn(4, 8, requires_grad=True)
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
        hidden.sum().backward()
        optimizer.step()
        results.append(digest(*model.parameters()))
    assert results[0] == results[1]


@pytest.mark.parametrize("make", [lambda w: optim.AdamW(w, fused=True), optim.Adafactor])
def test_a_node_never_reads_a_weight_that_has_been_updated(make):
    weight, inputs = nn.Parameter(torch.ones(3)), torch.ones(3, requires_grad=True)
    optimizer = make([weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (inputs * weight.detach() * weight).sum().backward()
    assert optimizer.state[weight]["step"] == 1
