"""`--optimizer`: the choice, and runs with the compact ones."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from snugfit.errors import OptionError, SnapshotError
from snugfit.optim import compact
from snugfit.recipes import fitting
from snugfit.recipes.host import Host
from snugfit.recipes.job import Observer, Optimizer, Stopped
from snugfit.recipes.pacing import Pacing
from snugfit.system.wear import ledger
from snugfit.units import GIB, MIB, SECONDS_PER_DAY
from support.jobs import Stopper, assert_same_weights, run, weights
from support.tiny_models import write_chats, write_table

ADAMW, ADAFACTOR, BFLOAT16 = list(Optimizer)[1:]


class Small(Host):
    """Plain PyTorch, with a budget in name only."""

    budget_bytes = 0  # in the property's place

    def __init__(self, budget_bytes):
        super().__init__()
        self.budget_bytes = budget_bytes


class Listener(Observer):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)


@pytest.fixture(autouse=True)
def tiny_weights_count(monkeypatch):
    monkeypatch.setattr(compact, "_MIN_VALUES", 1000)


def test_more_memory_never_gets_a_cheaper_optimizer_and_enough_gets_adamw():
    mib = st.integers(0, 3000).map(lambda count: count * MIB)

    @given(mib, mib, mib, mib, st.booleans())
    def check(weight_bytes, activation_bytes, budget_bytes, more_bytes, keeps_gradients):
        sizes = fitting.Sizes(
            weight_bytes=weight_bytes,
            halved_bytes=weight_bytes // 2,
            largest_bytes=weight_bytes // 3,
            largest_dense_bytes=weight_bytes // 5,
            activation_bytes=activation_bytes,
        )
        budgets = fitting.budgets_for(sizes, keeps_gradients=keeps_gradients)
        on_gpu = fitting.budgets_for(sizes, keeps_gradients=keeps_gradients, on_gpu=True)
        assert all(on_gpu[one] > budgets[one] for one in budgets if one is not ADAMW)
        tight, roomy = (fitting.choose(budgets, budget_bytes + n) for n in (0, more_bytes))
        assert [*budgets].index(roomy.optimizer) <= [*budgets].index(tight.optimizer)
        assert fitting.choose(budgets, budgets[ADAMW]) == (ADAMW, "")
        if min(budgets.values()) <= 0.95 * budget_bytes:
            assert budgets[tight.optimizer] <= budget_bytes

    check()


def test_auto_says_why_and_a_resumed_run_keeps_its_choice(tiny, tmp_path, monkeypatch):
    budgets = {ADAMW: 900 * MIB, ADAFACTOR: 600 * MIB, BFLOAT16: 400 * MIB}
    monkeypatch.setattr(fitting, "budgets_for", lambda *_, **__: budgets)
    job = tiny / "bert", write_table(tmp_path / "a.csv")
    settings = {"max_steps": 5, "batch_size": 8}
    result = run(*job, tmp_path / "unbroken", heard := Listener(), Small(500 * MIB), **settings)
    assert result.optimizer is BFLOAT16
    assert "AdamW needs 900 MiB and Adafactor needs 600 MiB. So 500 MiB gets" in heard.said[1]

    with pytest.raises(Stopped):
        run(*job, out := tmp_path / "run", Stopper(2), optimizer=BFLOAT16, **settings)
    with pytest.raises(SnapshotError, match="--optimizer was adafactor-bfloat16, not adamw"):
        run(*job, out, optimizer=ADAMW, **settings)
    assert run(*job, out, None, Small(GIB), **settings).optimizer is BFLOAT16
    assert_same_weights(out, tmp_path / "unbroken")

    assert run(*job, out, None, Small(GIB), restart=True, **settings).optimizer is ADAMW
    assert run(*job, out, None, Small(500 * MIB), **settings).optimizer is ADAMW
    run(*job, tmp_path / "no budget", **settings)
    assert_same_weights(out, tmp_path / "no budget")


def test_measuring_leaves_batch_norm_alone_and_an_adapter_keeps_adamw(tiny, colours, tmp_path):
    settings = {"max_steps": 2, "image_pixels": 32}
    for name, host in (("measured", Small(GIB)), ("plain", Host())):
        run(tiny / "resnet", colours, tmp_path / name, None, host, **settings)
    assert_same_weights(tmp_path / "measured", tmp_path / "plain")

    job = tiny / "llama", write_chats(tmp_path / "a.jsonl"), tmp_path / "adapter"
    with pytest.raises(OptionError, match="is for --full"):
        run(*job, optimizer=BFLOAT16)
    assert run(*job, None, Small(MIB), max_steps=1).optimizer is ADAMW


def test_batch_norm_doubles_adafactors_rate():
    def rates(layer):
        model = SimpleNamespace(network=layer(4), learning_rate=1)
        return [fitting.default_rate(model, one) for one in (ADAMW, ADAFACTOR, BFLOAT16)]

    assert (rates(torch.nn.BatchNorm2d), rates(torch.nn.LayerNorm)) == ([1, 2, 2], [1, 1, 1])


@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("gpt2", BFLOAT16, {"full": True}),
        ("llama", BFLOAT16, {"full": True, "accumulate": 2, "batch_size": 2}),
        ("llama", BFLOAT16, {"full": True, "trained_blocks": 1}),
        ("llama", ADAFACTOR, {"full": True}),
        ("llama", ADAFACTOR, {}),
    ],
    ids=str,
)
def test_a_language_model_learns_and_opens_in_transformers(
    tiny, tmp_path, name, optimizer, options
):
    job = tiny / name, write_chats(tmp_path / "a.jsonl"), tmp_path / "run"
    result = run(*job, epochs=3, learning_rate=0.01, optimizer=optimizer, **options)
    assert {sample.after.strip() for sample in result.samples} == {"fig axe"}
    assert result.test.loss == pytest.approx(result.validation.loss, abs=0.5)
    if optimizer is BFLOAT16:
        stored = weights(tmp_path / "run")
        assert {weight.dtype for weight in stored.values()} == {torch.bfloat16, torch.float32}
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
        assert loaded.dtype is torch.float32
        assert all(torch.equal(loaded.state_dict()[key], w.float()) for key, w in stored.items())


def test_the_default_pace_of_snapshots_fits_the_drives_credit(drive_path):
    account, days = ledger.account_of(drive_path), 3
    pacing = Pacing(SimpleNamespace(), 1, drive_path)
    size_bytes = int(account.capacity_bytes / 20)
    saves = (
        days * SECONDS_PER_DAY / pacing.seconds_between_saves(size_bytes, days * SECONDS_PER_DAY)
    )
    affordable_bytes = account.balance().credit_bytes + days * account.bytes_per_day
    assert saves * size_bytes == pytest.approx(affordable_bytes / 2)
    assert pacing.seconds_between_saves(size_bytes, 3600) == 600
    assert pacing.seconds_between_saves(MIB, math.inf) == 600
