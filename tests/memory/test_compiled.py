"""`torch.compile` under a budget. The oracle is plain PyTorch without it."""

import runpy
import sys
import warnings

import pytest
import torch
import torch._inductor.compile_fx  # `torch.compile` imports it; here once, before any fork
from torch import nn

import snugfit
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import digest, kernel_peak_bytes, runtime_with_room, warm_up
from support.processes import ROOT, in_child


def network():
    torch.manual_seed(0)
    layers = (m for _ in range(7) for m in (nn.Linear(16, 16), nn.ReLU(), nn.ReLU()))
    return nn.Sequential(*layers, nn.Dropout())


def train(model, forward, step, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        with step():
            forward(torch.rand(rows, 16)).mean().backward()
            optimizer.step()
    return digest(*model.parameters(), torch.get_rng_state())


def plain_bits(rows):
    return in_child(lambda: train(model := network(), model, torch.enable_grad, rows))


def in_place(model):
    model.compile()
    return model


WAYS = {
    "module": torch.compile,
    "in place": in_place,
    "function": lambda model: torch.compile(fullgraph=True)(lambda inputs: model(inputs)),
}


@pytest.mark.parametrize(
    ("way", "is_before"), [("module", True), ("in place", True), ("function", False)]
)
def test_compiled_code_runs_eagerly_with_one_notice(way, is_before):
    expected, model = plain_bits(64), network()
    forward = WAYS[way](model) if is_before else None
    with pytest.warns(snugfit.SnugfitWarning) as caught, snugfit.Runtime() as runtime:
        assert train(model, forward or WAYS[way](model), runtime.step, 64) == expected
    [notice] = caught
    assert "torch.compile is off" in str(notice.message)
    assert notice.filename == __file__
    assert not runtime.stats().exact
    assert str(runtime.stats()).endswith("PyTorch: compiled code ran eagerly")


@pytest.mark.filterwarnings("ignore:torch.compile is off")
def test_a_compiled_model_keeps_the_budget_with_no_writes():
    expected = plain_bits(2**16)
    with runtime_with_room(64, write_limit=0) as runtime:
        model = torch.compile(network())
        assert train(model, model, runtime.step, 2**16) == expected
    stats = runtime.stats()
    assert kernel_peak_bytes() <= stats.budget_bytes
    assert stats.swap_written_bytes == 0


@pytest.mark.filterwarnings("ignore:torch.compile is off")
def test_compiled_code_runs_before_the_block_and_after_it():
    marked = torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: (x + 2,))
    x = torch.zeros(1)
    assert marked(x) == 2
    with snugfit.Runtime():
        assert marked(x) == 1
        with torch.compiler.set_stance("default"):
            assert marked(x) == 1
    assert marked(x) == 2


def test_a_program_that_turns_the_compiler_off_gets_no_notice():
    warnings.simplefilter("error", snugfit.SnugfitWarning)
    with snugfit.Runtime() as runtime, torch.compiler.set_stance("force_eager"):
        assert torch.compile(torch.sin)(torch.zeros(1)) == 0
    assert runtime.stats().exact


@pytest.mark.filterwarnings("ignore:torch.compile is off")
def test_cond_still_finds_the_tensors_in_its_closures():
    weight = torch.ones(2, requires_grad=True)

    @torch.compile
    def scale(x):
        return torch.cond(x.sum() > 0, lambda x: x * weight, lambda x: x - weight, (x,))

    with snugfit.Runtime():
        scale(torch.tensor([2.0, 3.0], requires_grad=True)).sum().backward()
    assert weight.grad.tolist() == [2, 3]


def test_the_example(capsys):
    def losses():
        warm_up()
        sys.argv = ["", f"--memory={resident_bytes() + 200 * MIB}", "--steps=2", "--batch-size=2"]
        runpy.run_path(str(ROOT / "examples/compiled_model.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()[:2]

    with pytest.warns(snugfit.SnugfitWarning, match="torch.compile is off"):
        found = losses()
    torch.compile = lambda function: function
    assert found == losses()
    assert found[1].startswith("step 2: loss")
