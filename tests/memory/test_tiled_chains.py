"""Chains give plain PyTorch's bits, whatever touches their deferred tensors, and save memory."""

import contextlib
import dataclasses
import gc
import os
import random
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import snugfit
from snugfit.memory.operands import tensors_in
from snugfit.memory.step_loop import StepLoop
from snugfit.memory.tiling import rows
from snugfit.memory.tiling.chain import Chain, Stage, tiles_of
from snugfit.memory.tiling.proofs import Proofs
from snugfit.plan.planner import make_plan
from snugfit.plan.records import ProductCut
from snugfit.torch_internals import bare_kernels, operator_named, read_switches, tensor_address
from support.budgets import digest, is_dropped, kernel_peak_bytes, runtime_with_room
from support.processes import in_child
from support.random_chains import (
    LINKS,
    Parameters,
    count_successes,
    every_chain,
    random_training,
)
from support.second_runs import layouts
from support.tiling_cases import Maker, arguments_for, checks_shapes, kernels_with_rules, spoil

# A longer search: SWEEP=20 pytest tests/memory/test_tiled_chains.py
ROUNDS = int(os.environ.get("SWEEP", "1"))


@pytest.fixture
def successes(monkeypatch):
    return count_successes(monkeypatch)


@pytest.mark.parametrize("first", range(0, 24 * ROUNDS, 8))
def test_random_chains_with_stray_accesses(first, successes):
    def chained(seed):
        options = random.Random(seed)
        room_bytes, kept_share = options.choice((None, 6 * 2**20)), options.choice((0, 0.4, 0.8))
        with every_chain(seed % 3 > 0, room_bytes, kept_share) as runtime:
            return random_training(seed, runtime.step), list(successes.values())

    warnings.simplefilter("ignore")
    totals = []
    for seed in range(first, first + 8):
        actual, used = in_child(chained, seed)
        assert actual == in_child(random_training, seed, contextlib.nullcontext), seed
        totals.append(used)
    assert min(map(sum, zip(*totals, strict=True))) > 8


def test_steps_with_chains_keep_to_their_program(monkeypatch, successes):
    """Autograd would accumulate with another operator if a chain held on to a gradient."""
    monkeypatch.setattr(StepLoop, "_on_mismatch", lambda _, info, *__: pytest.fail(info.name))
    with every_chain() as runtime:
        p = Parameters(8, 96, 384)
        for _ in range(4):
            with runtime.step():
                value = torch.randn(8, 96, 384) + p.bias
                for link in LINKS:
                    value = link(value, p) + value
                value.sum().backward()
                del value
    assert min(successes.values()) > 3


def test_a_long_chain_is_split_and_keeps_nothing_alive(successes):
    def work(step):
        gc.disable()
        for _ in range(3):
            with step():
                value = first = torch.ones(512, 512).clone() + 1
                for _ in range(1200):
                    value = value * 1.001
                storage = weakref.ref(first.untyped_storage())
                result = value.sum().item()
                del first, value
                assert storage() is None
        return result

    expected = in_child(work, contextlib.nullcontext)
    with every_chain() as runtime:
        assert work(runtime.step) == expected
    assert successes["_defer"] > 2000


def test_an_intermediate_has_no_bytes_and_its_node_is_autograds_own():
    def work(step):
        weight, seen = torch.ones(512, 512, requires_grad=True), []
        for _ in range(3):
            with step():
                inner = (weight + 1).clone() * 3
                seen.append((is_dropped(tensor_address(inner)), inner.grad_fn.name()))
                inner.add(2).softmax(0).sum().backward()
                del inner
        return seen[-1]

    with every_chain() as runtime:
        assert work(runtime.step) == (True, "MulBackward0")


def test_a_mistake_in_a_deferred_operator_is_raised_at_once(successes):
    with every_chain() as runtime:
        weight = torch.ones(512, 512)
        for other in [weight] * 3 + [weight[:, :7], weight.to("meta")]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(runtime.step())
                first = weight.clone() + 1
                if other is not weight:
                    stack.enter_context(pytest.raises(RuntimeError, match=r"must match|meta"))
                inner = first * other
                assert other is weight
                (inner + 1).sum()
                del first, inner
        assert successes["_defer"]


def language_model(step):
    torch.manual_seed(0)
    weight, head = torch.randn(64, 64, requires_grad=True), torch.randn(24_000, 64)
    for _ in range(5):
        with step():
            hidden = (torch.randn(2, 256, 64) @ weight).tanh()
            scores = functional.linear(hidden, head).view(512, -1)
            loss = functional.cross_entropy(scores, torch.randint(24_000, [512]))
            del scores
            loss.backward()
    return digest(loss, weight.grad)


def attention(step):
    torch.manual_seed(0)
    inputs = torch.randn(3, 12, 4, 512, 8).requires_grad_()
    for _ in range(5):
        with step(), torch.no_grad():
            query, key, value = inputs * 1
            result = ((query @ key.transpose(2, 3)) / 3 + key[:, :1, None, :, 0]).softmax(
                -1
            ) @ value
    return digest(result)


def feed_forward(step):
    torch.manual_seed(0)
    up, down = torch.randn(64, 1536) / 8, torch.randn(1536, 64) / 40
    bias = torch.zeros(64, requires_grad=True)
    for _ in range(5):
        with step():
            hidden = torch.randn(8192, 64) + bias
            (functional.gelu(hidden @ up) @ down).square().mean().backward()
    return digest(bias.grad)


def update(step):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(2048, 3072))
    weight.grad, optimizer = torch.randn_like(weight), torch.optim.AdamW([weight])
    for _ in range(5):
        with step():
            optimizer.step()
    return digest(*weight.split(128))


@pytest.mark.parametrize(
    ("work", "room_mib"),
    [(language_model, 112), (attention, 118), (feed_forward, 136), (update, 152)],
)
def test_the_planner_takes_chains_that_end_the_writes(work, room_mib, successes):
    def run(**options):
        def planner(trace, machine):
            machine = dataclasses.replace(machine, allowed_bytes_per_second=0)
            return make_plan(trace, machine, **options)

        written = []
        with runtime_with_room(room_mib, planner=planner) as runtime:

            @contextlib.contextmanager
            def step():
                with runtime.step():
                    yield
                written.append(runtime.stats().swap_written_bytes)

            result = work(step)
        assert kernel_peak_bytes() <= runtime.stats().budget_bytes
        return result, written[-1] - written[-2], successes, runtime.stats().exact

    warnings.simplefilter("ignore")
    result, written_bytes, _, exact = in_child(run)
    assert (result, written_bytes, exact) == (in_child(work, contextlib.nullcontext), 0, True)
    _, written_bytes, used, _ = in_child(run, whole_tensors=True)
    assert written_bytes > 0
    assert not any(used.values())


def test_a_cut_call_has_the_layout_and_the_bits_of_the_whole():
    """Over the sweep of the tiling rules, for each call that a chain would take."""

    def call_for(name, seed):
        make = Maker(f"{name} {seed}")
        torch.set_num_threads(make.threads)
        args, kwargs = arguments_for(name, make)
        return spoil(args, make) if make.chance(0.15) and checks_shapes(name) else args, kwargs

    warnings.simplefilter("ignore")
    kernels = {name: info for name, info in kernels_with_rules().items() if not info.resizes}
    taken = set()
    with snugfit.Runtime() as runtime, bare_kernels():
        launcher = runtime._manager.loop._backend.chains
        for name, info in kernels.items():
            if info.row.tiling not in ("elementwise", "softmax", "loss", "loss_backward"):
                continue
            for seed in range(ROUNDS * (6 if info.row.tiling == "elementwise" else 60)):
                try:
                    args, kwargs = call_for(name, seed)
                except RuntimeError:  # this shape has no such overlap
                    continue
                if not (operator := launcher._inspect(info, args, kwargs)):
                    continue
                end = Stage(info, list(args), kwargs, read_switches("cpu"), operator.rows)
                chain = Chain.ending_in(end, lambda _: None, 3)
                try:
                    expected = tensors_in(info.run(*call_for(name, seed)[0], **kwargs))
                except IndexError:  # a target is out of range
                    with pytest.raises(IndexError):
                        launcher._run_tiled(operator, chain, None, None)
                    continue
                actual = tensors_in(launcher._run_tiled(operator, chain, None, None))
                assert layouts(actual) == layouts(expected), (name, seed)
                assert digest(*actual) == digest(*expected), (name, seed)
                taken.add(name)
    assert len(taken) > 50


def test_a_trial_decides_for_any_data():
    """Whichever way it goes, other numbers of other magnitudes go the same way."""
    choice, mm = random.Random(0), operator_named("aten::mm")
    with snugfit.Runtime() as runtime, bare_kernels():
        proofs, tried = runtime._manager.loop._backend.chains.proofs, 0
        for _ in range(40 * ROUNDS):
            torch.set_num_threads(choice.choice((1, 2, 3, 8)))
            length, inner, width = (choice.choice((16, 48, 100, 528, 2000)) for _ in range(3))

            def operands(length=length, inner=inner, width=width, turned=choice.random() < 0.5):  # noqa: B008
                right = torch.randn(width, inner).T if turned else torch.randn(inner, width)
                return torch.randn(length, inner).relu() * torch.randn(length, 1).exp(), right

            if cut := rows.cut_rows(mm, operands(), {}):
                tiles, tried = choice.choice((2, 3, 8)), tried + 1
                holds = not proofs.failures([ProductCut(cut.product, cut.parts, tiles)])
                for left, right in (operands(), operands()):
                    parts = [
                        left.narrow(0, *t.of(length)) @ right for t in tiles_of(cut.parts, tiles)
                    ]
                    assert torch.equal(torch.cat(parts), left @ right) == holds
    assert tried > 30


def test_a_product_whose_trial_fails_runs_whole(monkeypatch):
    expected = in_child(feed_forward, contextlib.nullcontext)
    monkeypatch.setattr(Proofs, "_try", lambda *_: False)
    with every_chain() as runtime:
        assert feed_forward(runtime.step) == expected
        table = runtime._manager.plan_cache.entries[0].program.table
    linked = {instruction.name for instruction in table if instruction.link}
    assert linked
    assert "mm" not in linked


def with_pack_hook(values, scale):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t * 0.5, lambda t: t * 2):
        return torch.autograd.grad(((values + 1).abs() * scale).sum(), scale)[0]


def with_tangent(values, scale):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(scale.detach(), torch.ones_like(scale))
        return forward_ad.unpack_dual((values + 1) * 3 * dual).tangent.sum(0)


@pytest.mark.parametrize("function", [with_pack_hook, with_tangent])
def test_the_same_operator_inside_a_chains_own_gets_its_own_result(function, successes):
    def work(step):
        torch.manual_seed(0)
        values, scale, results = torch.randn(512, 512), torch.rand(512, requires_grad=True), []
        for _ in range(3):
            with step():
                torch.ones(2**16)  # from here the step follows its program
                results.append(function(values, scale))
        return digest(*results)

    expected = in_child(work, contextlib.nullcontext)
    with every_chain() as runtime:
        assert work(runtime.step) == expected
    assert successes["_defer"]
