"""Threads share a generator as in plain PyTorch, and no wait for one can deadlock."""

import contextlib
import faulthandler
import functools
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from snugfit.memory.recompute.calls import Call
from support.budgets import digest, pattern, runtime_with_room
from support.chains import ROOM_MIB, assert_recomputed_as_plain, chain, dropped_nodes, train_chain
from support.processes import in_child

DRAWS = {
    "uniform": lambda like: torch.empty_like(like).uniform_(),
    "normal": lambda like: torch.empty_like(like).normal_(),
    "exponential": lambda like: torch.empty_like(like).exponential_(),
    "rrelu": lambda like: torch.rrelu(-torch.ones_like(like), training=True),
}


@contextlib.contextmanager
def repeating(work):
    """On another thread, as a loader does."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0002):
            work()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        future.result()


def noisy_steps(runtime, draw, links=16):
    """Returns the start of every noise. Other numbers the second time would change the gradient."""
    starts = []

    def link(value):
        noise = draw(value)
        starts.append(tuple(noise[:16].tolist()))
        return value * noise

    for _ in range(3):
        with runtime.step():
            ones = torch.ones(2**20, requires_grad=True)
            result = chain(ones, link, links)
            result.sum().backward()
            assert torch.allclose(ones.grad, result, rtol=1e-4, atol=1e-30)
    return starts


@pytest.mark.parametrize("name", DRAWS)
def test_no_number_comes_twice_and_every_recomputation_is_right(name):
    draw, theirs = DRAWS[name], []
    loaders_draw = DRAWS["uniform" if name == "rrelu" else name]  # rrelu takes no lock
    with (
        runtime_with_room(ROOM_MIB, write_limit="1MB/day") as runtime,
        repeating(lambda: theirs.append(tuple(loaders_draw(torch.empty(16)).tolist()))),
    ):
        ours = noisy_steps(runtime, draw)
    assert len(theirs) > 20
    assert len({*ours, *theirs}) == len(ours) + len(theirs)
    assert runtime.stats().recomputed_ops > 0


def test_two_threads_use_up_one_stream_between_them():
    counts = []
    runtime = runtime_with_room(ROOM_MIB, write_limit="1MB/day")
    torch.manual_seed(0)
    with runtime, repeating(lambda: counts.append(len(torch.rand(3)))):
        counts += [2**20] * len(noisy_steps(runtime, DRAWS["uniform"]))
    plain = torch.Generator().manual_seed(0)
    for count in counts:
        torch.rand(count, generator=plain)
    assert torch.equal(torch.get_rng_state(), plain.get_state())


def test_another_thread_seeds_the_generator():
    with runtime_with_room(ROOM_MIB, write_limit="1MB/day") as runtime, repeating(torch.seed):
        noisy_steps(runtime, DRAWS["uniform"])
    assert runtime.stats().recomputed_ops > 0


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@pytest.mark.parametrize("caller", [lambda function, *args: function(*args), on_a_thread])
def test_a_hook_draws_in_the_middle_of_a_random_operator(caller):
    def pack(tensor):
        caller(torch.rand, 3)
        return tensor.detach()

    def forward(weight):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = torch.rrelu(weight - 0.5, training=True)
        return chain(value)

    work = functools.partial(train_chain, forward=forward)
    assert_recomputed_as_plain(work, ROOM_MIB + 16, write_limit="auto")


WAITS_WITH_THE_GIL = {
    "get": torch.get_rng_state,
    "seed": lambda: torch.manual_seed(1),
    "clone": lambda: torch.default_generator.clone_state(),
}


@pytest.mark.parametrize("wait", WAITS_WITH_THE_GIL)
@pytest.mark.parametrize("access", ["writes a read-only tensor", "reads a dropped one"])
def test_a_thread_faults_while_it_holds_the_generator(wait, access):
    faulthandler.dump_traceback_later(30, exit=True, file=2)  # a deadlock holds the GIL
    with runtime_with_room(ROOM_MIB + 16, write_limit="1MB/day") as runtime:
        weight, buffer = pattern(4).requires_grad_(), pattern(4, 1)
        for step in range(3):
            with runtime.step():
                result = chain(weight + buffer, lambda value: value.sigmoid().sin(), 12)
                result = chain(result, links=12)
                if step == 2:
                    dropped = dropped_nodes(result)[0]._saved_self.detach()
                    draw = buffer.normal_ if "read-only" in access else dropped.bernoulli
                    (thread := threading.Thread(target=draw)).start()
                    while thread.is_alive():
                        WAITS_WITH_THE_GIL[wait]()
                result.sum().backward()
    assert runtime.stats().recomputed_ops > 0


INTERRUPTIONS = {
    "itself": lambda buffer: buffer.fill_(2),
    "through a thread that it waits for": lambda buffer: on_a_thread(buffer.fill_, 2),
}


@pytest.mark.parametrize("way", INTERRUPTIONS)
def test_a_signal_handler_changes_an_input_in_the_middle_of_its_recomputation(way, monkeypatch):
    def gradient(weight, buffer):
        def link(value):
            return (value + buffer).sin()

        return digest(*torch.autograd.grad(chain(chain(weight, link, 12), links=12).sum(), weight))

    def interrupted(call, *arguments):
        if call._info.name == "add":
            monkeypatch.undo()
            signal.raise_signal(signal.SIGUSR1)
        return run_again(call, *arguments)

    expected = in_child(lambda: gradient(pattern(4).requires_grad_(), pattern(4, 1)))
    faulthandler.dump_traceback_later(30, exit=True, file=2)
    run_again = Call.run_again
    with runtime_with_room(ROOM_MIB + 16, write_limit="1MB/day") as runtime:
        weight, buffer = pattern(4).requires_grad_(), pattern(4, 1)
        signal.signal(signal.SIGUSR1, lambda *_: INTERRUPTIONS[way](buffer))
        for step in range(3):
            if step == 2:
                monkeypatch.setattr(Call, "run_again", interrupted)
            with runtime.step():
                assert gradient(weight, buffer) == expected
    assert buffer.min() == 2


def test_no_finalizer_runs_on_the_thread_that_serves_faults():
    """One that touched a protected tensor there would wait for itself."""
    threads = set()
    with runtime_with_room(ROOM_MIB, write_limit="1MB/day") as runtime:
        train_chain(runtime.step, chain, steps=2)
        weight = pattern(4).requires_grad_()
        with runtime.step():
            result = chain(weight)
            dropped = dropped_nodes(result)[-1]._saved_self.detach()
            gc.callbacks.append(lambda *_: threads.add(threading.current_thread().name))
            gc.set_threshold(20)
            on_a_thread(dropped.sum)
            gc.collect(0)
            servers = {thread.name for thread in threading.enumerate() if "faults" in thread.name}
    assert "MainThread" in threads
    assert servers
    assert gc.isenabled()
    assert not servers & threads
