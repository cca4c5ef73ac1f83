"""A recomputation gives the bits of the first run, and changes nothing else."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from snugfit.plan.planner import make_plan
from snugfit.plan.records import Plan
from support.budgets import digest, kernel_written_bytes, pattern
from support.chains import ROOM_MIB, assert_recomputed_as_plain, chain, train_chain
from support.training import train


@pytest.mark.parametrize(
    ("name", "room_mib", "options"),
    [
        ("convolutional", 110, {"optimizer": "sgd"}),
        ("transformer", 130, {"accumulate": 2, "clip": True, "lengths": (64,) * 6}),
        ("transformer", 78, {"autocast": True, "lengths": (32,) * 3}),
    ],
)
def test_models_train_with_no_writes(name, room_mib, options):
    written = []

    def work(step):
        @contextlib.contextmanager
        def counted():
            before = kernel_written_bytes()
            with step():
                yield
            written.append(kernel_written_bytes() - before)

        return train(counted, name, **options)

    assert_recomputed_as_plain(work, room_mib, write_limit=0)
    # The second step is recorded too, since it holds the optimizer's state. With no plan, what is
    # dropped depends on the timings.
    assert max(written[:2]) < 16 * 2**20
    assert not any(written[2:])


@pytest.mark.parametrize("batch_mib", [4, 24])
def test_a_first_batch_is_not_taken_for_a_frozen_weight(batch_mib):
    """Both are older than the first step, which changes neither. But only one is written once."""
    written = []

    def work(step):
        weight = pattern(4).requires_grad_()
        for seed in range(6):
            batch = pattern(batch_mib, seed=seed)
            before = kernel_written_bytes()
            with step():
                chain(weight * batch.mean()).sum().backward()
                weight.data.sub_(weight.grad, alpha=0.1)
                weight.grad = None
            written.append(kernel_written_bytes() - before)
            del batch
        return digest(weight)

    assert_recomputed_as_plain(work, ROOM_MIB + batch_mib, write_limit=0)
    assert not any(written[1:])


def in_place(value):
    result = value * 1.5
    result[::3].add_(1)
    return result.mul_(0.5).add_(value).sin()


def with_own_generator(generator, value):
    return (value * torch.empty_like(value).uniform_(generator=generator)).sin()


def normalised(value):
    return nn.functional.batch_norm(value.view(16, 64, -1), None, None, training=True).view(-1)


LINKS = {
    "dropout": lambda value: torch.dropout(value, 0.1, True).sin(),
    "rrelu": lambda value: torch.rrelu(value - 0.3, training=True),
    "in-place": in_place,
    "in-place-activation": lambda value: nn.functional.silu(value * 2, inplace=True),
    "several-results": normalised,
    "views": lambda value: value.view(1024, -1).t().sin().reshape(-1),
}


@pytest.mark.parametrize("link", LINKS)
def test_links(link):
    forward = functools.partial(chain, link=LINKS[link], links=20)
    work = functools.partial(train_chain, forward=forward)
    assert_recomputed_as_plain(work, 80, write_limit="auto")


def test_a_users_generator_ends_as_it_would():
    def work(step):
        generator = torch.Generator().manual_seed(1)
        link = functools.partial(with_own_generator, generator)
        return train_chain(step, lambda w: chain(w, link, 12)), digest(generator.get_state())

    assert_recomputed_as_plain(work)


def test_running_statistics_are_updated_once_however_many_there_are():
    def work(step):
        norm = nn.BatchNorm1d(2**14)  # its statistics are large enough to be managed
        trained = train_chain(step, lambda w: chain(w.view(64, -1), norm))
        return trained, digest(*norm.buffers())

    assert_recomputed_as_plain(work)


def overwrite_on_a_thread(buffer, value):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(buffer.fill_, value).result()


def overwrite_the_ends(buffer, value):
    address = torch._C.TensorBase.data_ptr(buffer)  # as C code gets it
    for offset in (0, buffer.nbytes - 4):
        ctypes.c_float.from_address(address + offset).value = value


OVERWRITES = {
    "operator": lambda buffer, value: buffer.fill_(value),
    "data": lambda buffer, value: buffer.data.mul_(0.5),
    "numpy": lambda buffer, value: buffer.numpy().fill(value),
    "thread": overwrite_on_a_thread,
    "pointer": overwrite_the_ends,
}


@pytest.mark.parametrize(
    ("way", "made"),
    [*((way, "inside") for way in OVERWRITES), ("thread", "before"), ("pointer", "before")],
)
def test_an_input_changes_before_the_recomputation(way, made):
    """As when a loader reuses its buffer. No node has saved it, so plain PyTorch does not mind."""
    earlier = pattern(4, 1), torch.ones(1)

    def work(step):
        large, small = earlier if made == "before" else (pattern(4, 1), torch.ones(1))
        steps = itertools.count(1)

        def overwrite(_):
            for buffer in (large, small) if next(steps) == 3 else ():  # no plan has seen it
                OVERWRITES[way](buffer, 2)

        def link(value):
            return (value + large + small).sin()

        return train_chain(step, functools.partial(chain, link=link), overwrite)

    assert_recomputed_as_plain(work, ROOM_MIB + 8)


def test_an_input_changes_while_an_operator_runs_and_nothing_is_dropped_yet():
    def work(step):
        buffer, steps = pattern(4, 1), itertools.count(1)

        def overwrite_once(tensor):  # a pack hook runs inside the operator
            if next(steps) == 3:
                overwrite_on_a_thread(buffer, 2)
            return tensor.detach()

        def forward(weight):
            value = weight + buffer
            with torch.autograd.graph.saved_tensors_hooks(overwrite_once, lambda tensor: tensor):
                value = value.sin()
            return chain(value)

        return train_chain(step, forward)

    assert_recomputed_as_plain(work, ROOM_MIB + 8)


def test_an_input_changes_at_its_ends_between_two_uses():
    buffer = pattern(4, 1)

    def link(value):
        buffer[0] += 1
        return (value + buffer).sin()

    def forward(weight):
        return chain(chain(weight, link, 4))

    assert_recomputed_as_plain(functools.partial(train_chain, forward=forward), ROOM_MIB + 24)


def test_a_second_storage_over_the_same_memory():
    def link(value):
        later = torch.empty(0).set_(value.detach().untyped_storage()[2**21 :])
        return (value.view(2, -1) + later).sin().view(-1)

    def forward(weight):
        return chain(chain(weight * 1, link, 3))

    assert_recomputed_as_plain(functools.partial(train_chain, forward=forward), ROOM_MIB + 16)


def test_an_input_that_numpy_can_write_at_any_time():
    def work(step):
        array = pattern(4, 1).numpy().copy()
        buffer = torch.from_numpy(array)
        return train_chain(step, lambda w: chain(w + buffer), lambda _: array.__imul__(0.5).size)

    assert_recomputed_as_plain(work, ROOM_MIB + 8)


def test_settings_that_differ_at_the_recomputation():
    def link(value):  # a sum's last bits follow the number of threads
        rows = value.view(2, -1)
        return (rows * torch.empty(rows.shape).fill_(1.1) - rows.detach().sum() / 2**20).sin()

    def forward(weight):
        torch.set_num_threads(3)
        torch.set_default_dtype(torch.float32)
        result = chain(weight, link, 10)
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float64)
        return result

    def work(step):
        with torch.autocast("cpu"):
            return train_chain(step, forward), torch.get_num_threads(), torch.get_default_dtype()

    assert_recomputed_as_plain(work)


def test_a_cache_does_not_grow_and_custom_code_runs_once():
    calls = []

    @torch.library.custom_op("snugfit_tests::counted", mutates_args=())
    def counted(value: torch.Tensor) -> torch.Tensor:
        calls.append("operator")
        return value + len(calls)

    counted.register_autograd(lambda context, gradient: gradient)

    def work(step):
        cache = [torch.empty(0)]

        def link(value):
            calls.append("module")
            cache[0] = torch.cat([cache[0], value[:10].detach()])
            return (value + cache[0].sum()).sin()

        trained = train_chain(step, lambda w: chain(counted(chain(w, link, 12)), link, 12))
        return trained, len(cache[0]), calls

    assert_recomputed_as_plain(work)


def test_a_custom_operator_fills_a_recorded_tensor():
    library = torch.library.Library("snugfit_tests", "FRAGMENT")
    library.define("fill(Tensor(a!) out) -> ()")
    library.impl("fill", lambda out: overwrite_the_ends(out, 7), "CPU")

    def link(value):
        factor = torch.ones_like(value)
        torch.ops.snugfit_tests.fill(factor)
        return value * factor

    def forward(weight):
        return chain(chain(weight, link, 2))

    assert_recomputed_as_plain(functools.partial(train_chain, forward=forward), ROOM_MIB + 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_models_that_checkpoint(reentrant):
    def block(value):
        return chain(value, LINKS["dropout"], 2)

    def forward(weight):
        return chain(checkpoint(block, chain(weight, links=12), use_reentrant=reentrant), links=12)

    assert_recomputed_as_plain(functools.partial(train_chain, forward=forward), ROOM_MIB + 16)


@pytest.mark.parametrize("kept", [slice(0), slice(None, None, 2)], ids=["none", "half"])
def test_a_plan_that_leaves_out_recomputations_costs_only_time(kept):
    def planner(trace, machine):
        rewritten = make_plan(trace, dataclasses.replace(machine, allowed_bytes_per_second=0))
        if not rewritten.recomputation:
            return Plan()
        recomputes = dict(list(rewritten.recomputation.recomputes.items())[kept])
        return Plan(
            recomputation=dataclasses.replace(rewritten.recomputation, recomputes=recomputes)
        )

    work = functools.partial(train_chain, forward=functools.partial(chain, link=in_place))
    assert_recomputed_as_plain(
        work, write_limit="unlimited", planner=planner, jitter_microseconds=200
    )


def test_a_second_forward_pass_in_a_step_is_recomputed_too():
    def forward(weight):
        weight.cos().sum().backward()
        with torch.no_grad():
            weight.grad.mul_(0.5)
        return chain(weight)

    def work(step):
        return train_chain(step, forward, steps=4)

    assert assert_recomputed_as_plain(work, ROOM_MIB + 8, write_limit=0).recomputed_ops > 10
