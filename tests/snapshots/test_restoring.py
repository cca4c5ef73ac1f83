"""A restored run goes on exactly as it would have, and a state that does not fit is untouched."""

import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import snugfit
from snugfit import SnapshotError, Snapshots, SnugfitWarning
from support.states import bits, file_of


class Batches:
    """A stateful loader that draws on every source of randomness."""

    def __init__(self):
        self.generator, self.position = torch.Generator().manual_seed(5), 0

    def __next__(self):
        self.position += 1
        scale = random.gauss(1, 0.1) * np.random.normal(1, 0.1) + self.position / 100
        return torch.randn(4, 3, 6, 6, generator=self.generator) * scale

    def state_dict(self):
        return {"generator": self.generator.get_state(), "position": self.position}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.position = state["position"]


UPDATERS = {
    "adamw": (optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.01, total_steps=20)),
    "fused": (lambda p: optim.Adam(p, fused=True), lambda o: lr_scheduler.MultiStepLR(o, [2, 5])),
    "sgd": (
        lambda p: optim.SGD(p, 0.01, 0.9),
        lambda o: lr_scheduler.LambdaLR(o, lambda s: 0.9**s),
    ),
    "nadam": (optim.NAdam, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3)),
}


def new_run(seed, name="adamw"):
    for source in (torch.manual_seed, np.random.seed, random.seed):
        source(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.Dropout(), nn.Conv2d(40, 40, 3)
    )
    model = model.to(memory_format=torch.channels_last)
    optimizer = UPDATERS[name][0](model.parameters())
    schedule = UPDATERS[name][1](optimizer)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "data": Batches()}


def train(run, steps):
    for _ in range(steps):
        run["model"](next(run["data"])).square().mean().backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        run["schedule"].step()
    return bits({name: part.state_dict() for name, part in run.items()})


@pytest.mark.parametrize("name", UPDATERS)
@pytest.mark.parametrize("steps_before_restore", [0, 2])
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, name, steps_before_restore):
    expected = train(new_run(0, name), 8)
    run = new_run(0, name)
    with Snapshots(tmp_path) as snapshots:
        for step in range(1, 5):
            train(run, 1)
            snapshots.save(step, run)
    run = new_run(1, name)
    train(run, steps_before_restore)
    weight = run["model"][0].weight.data_ptr()
    assert Snapshots(tmp_path).restore(run) == 4
    assert run["model"][0].weight.data_ptr() == weight
    assert train(run, 4) == expected


def test_load_gives_state_dicts_and_leaves_the_random_state(tmp_path):
    run = new_run(0)
    expected = train(run, 2)
    Snapshots(tmp_path).save(2, run)
    before = bits(torch.manual_seed(9).get_state())
    loaded = Snapshots(tmp_path).load()
    assert bits(loaded) == expected
    assert loaded["model"]._metadata == run["model"].state_dict()._metadata
    assert bits(torch.get_rng_state()) == before


def test_containers_change_in_place(tmp_path):
    pair = namedtuple("pair", "tensor count")
    saved = {"pair": pair(torch.ones(2), 7), "log": [1, 2], "best": {"a": 1}, "last": deque([3], 2)}
    Snapshots(tmp_path).save(0, saved | {"seen": {4}, "epoch": 3, "history": [torch.ones(1)]})
    tensor, log, best, last, seen = torch.zeros(2), [5, 6, 7], {"b": 2}, deque(maxlen=2), {9}
    state = {"pair": pair(tensor, 0), "log": log, "best": best, "last": last, "seen": seen}
    Snapshots(tmp_path).restore(state)
    assert state["pair"].tensor is tensor
    assert (tensor.tolist(), state["pair"].count) == ([1, 1], 7)
    assert (log, best, last, seen) == ([1, 2], {"a": 1}, deque([3]), {4})
    assert (state["epoch"], state["history"]) == (3, [torch.ones(1)])


def test_generators_of_the_user(tmp_path):
    def make():
        return [
            torch.Generator(),
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        ]

    def draw(own, *others):
        return torch.rand(1, generator=own).item(), [other.random() for other in others]

    saved, restored = make(), make()
    draw(*saved)
    Snapshots(tmp_path).save(0, saved)
    Snapshots(tmp_path).restore(restored)
    assert draw(*restored) == draw(*saved)


def test_the_model_alone_and_a_lazy_one(tmp_path):
    model = nn.Linear(3, 2)
    Snapshots(tmp_path).save(0, {"model": model, "optimizers": [optim.AdamW(model.parameters())]})
    state = {"model": nn.LazyLinear(2)}
    Snapshots(tmp_path).restore(state)
    assert list(state) == ["model"]
    assert bits(state["model"].state_dict()) == bits(model.state_dict())


def test_one_container_in_two_places(tmp_path):
    Snapshots(tmp_path).save(0, {"best": {"loss": 1}, "same": {"loss": 1}, "last": {"loss": 2}})
    state = dict.fromkeys(("best", "same", "last"), shared := {"loss": None})
    Snapshots(tmp_path).restore(state)
    assert state == {"best": {"loss": 1}, "same": {"loss": 1}, "last": {"loss": 2}}
    assert state["best"] is state["same"] is shared


@pytest.mark.parametrize("stepped", [False, True])
def test_an_optimizer_with_a_state_of_its_own(tmp_path, stepped):
    saved, restored = (optim.SGD([torch.ones(2)]) for _ in range(2))
    saved.state["k"] = torch.tensor([5])
    if stepped:
        restored.state["k"] = torch.tensor([1])
    Snapshots(tmp_path).save(0, saved)
    Snapshots(tmp_path).restore(restored)
    assert restored.state["k"] == 5


@pytest.mark.filterwarnings("ignore")
def test_buffers_that_get_their_shape_on_loading(tmp_path):
    saved, restored = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    saved(torch.randn(4, 3))
    Snapshots(tmp_path).save(0, saved)
    Snapshots(tmp_path).restore(restored)
    assert bits(restored.state_dict()) == bits(saved.state_dict())


def test_autograd_notices_a_restore(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    Snapshots(tmp_path).save(0, [weight])
    loss = weight.square().sum()
    Snapshots(tmp_path).restore([weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise KeyError("epoch")


def reverse_parameters(run):
    run["optimizer"] = optim.AdamW(list(run["model"].parameters())[::-1])


def tie(run):
    run["model"][1].bias = run["model"][0].bias


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda run: run["model"].append(nn.PReLU()), r"\['4.weight'\] is not in the snapshot"),
        (lambda run: run["model"].pop(3), r"\['3.weight'\] is not in the module"),
        (
            lambda run: run["model"][3].double(),
            "is torch float64 of shape .* saved as torch float32",
        ),
        (lambda run: setattr(run["model"], "3", nn.Conv2d(40, 5, 3)), r"shape \[5, 40, 3, 3\]"),
        (lambda run: run.update(scaler=1), r"\['scaler'\] is not in the snapshot"),
        (lambda run: run.update(optimizer=optim.SGD([torch.ones(1)])), r"groups of \[1\]"),
        (lambda run: run.update(optimizer=optim.SGD(run["model"].parameters())), "another kind"),
        (reverse_parameters, r"has a parameter of shape \[40\], but exp_avg of"),
        (lambda run: run.update(data=Picky()), r"\['data'\] refused its saved state"),
        (tie, "is tied to model.0.bias"),
    ],
)
def test_a_mismatch_is_named_and_leaves_the_model(tmp_path, change, cause):
    train(run := new_run(0), 1)
    Snapshots(tmp_path).save(0, run)
    run = new_run(1)
    change(run)
    before = bits(run["model"].state_dict())
    with pytest.raises(SnapshotError, match=cause):
        Snapshots(tmp_path).restore(run)
    assert bits(run["model"].state_dict()) == before


def test_a_state_that_cannot_change_is_refused(tmp_path):
    Snapshots(tmp_path).save(0, (torch.ones(1), 5))
    with pytest.raises(SnapshotError, match="cannot be restored in place"):
        Snapshots(tmp_path).restore((torch.ones(1), 0))


def test_a_state_of_another_kind_is_refused(tmp_path):
    Snapshots(tmp_path).save(0, [1, 2])
    with pytest.raises(SnapshotError, match="is a dict, but was saved as something else"):
        Snapshots(tmp_path).restore({"epoch": 0})


def test_a_queue_of_views_leaves_the_data_alone(tmp_path):
    data = torch.arange(4.0)
    state = {"recent": deque([(data[:2], 0)], maxlen=1)}
    Snapshots(tmp_path).save(0, state)
    state["recent"].append((data[2:], 1))
    Snapshots(tmp_path).restore(state)
    assert data.tolist() == [0, 1, 2, 3]
    assert [(batch.tolist(), number) for batch, number in state["recent"]] == [([0, 1], 0)]


@pytest.mark.parametrize("stepped", [False, True])
def test_fp32_state_of_a_bf16_model_is_not_rounded(tmp_path, stepped):
    def make(steps):
        weight = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
        optimizer, weight.grad = optim.NAdam([weight]), weight.detach()
        for _ in range(steps):
            optimizer.step()
            optimizer.state[weight]["master"] = torch.full((8,), 1 + steps / 1000)
        return optimizer

    Snapshots(tmp_path).save(0, saved := make(3))
    Snapshots(tmp_path).restore(restored := make(int(stepped)))
    assert bits(restored.state_dict()) == bits(saved.state_dict())


def test_only_moments_are_rounded_and_that_is_said(tmp_path):
    run = new_run(0)
    train(run, 3)
    lookalike = {"state": {0: {"exp_avg": torch.randn(99)}}}
    for moments in ("exact", "bf16"):
        Snapshots(tmp_path / moments, moments=moments).save(0, run | {"other": lookalike})
    exact, rounded = (file_of(tmp_path / name, 0).stat().st_size for name in ("exact", "bf16"))
    assert rounded < 0.7 * exact

    expected = Snapshots(tmp_path / "exact").load()
    for slots in expected["optimizer"]["state"].values():
        for name in ("exp_avg", "exp_avg_sq"):
            slots[name] = slots[name].bfloat16().float()
    assert bits(Snapshots(tmp_path / "bf16").load()) == bits(expected)
    with snugfit.Runtime() as runtime, pytest.warns(SnugfitWarning, match="not bit-identical"):
        Snapshots(tmp_path / "bf16").restore(new_run(1))
    assert not runtime.stats().exact
