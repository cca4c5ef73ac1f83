"""Random models whose every chain is taken, with accesses that no plan expects."""

import contextlib
import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import snugfit
from snugfit.memory.manager import Tuning
from snugfit.memory.tiling import rows
from snugfit.memory.tiling.deferring import ChainLauncher
from snugfit.plan.passes import chains
from snugfit.plan.planner import Planner
from snugfit.units import KIB
from support.budgets import digest


@contextlib.contextmanager
def every_chain(costly=True, room_bytes=None, kept_share=0.0, on_card=None):
    """A runtime that takes each chain that it finds, on small tensors, whether or not it pays.

    A share of the storages is kept from being deferred, which leaves more of them as donors.
    """
    can_defer = chains._Finder._can_defer

    def may_defer(finder, storage):
        return random.Random(storage).random() >= kept_share and can_defer(finder, storage)

    def planner(trace, machine):
        found = chains.find_chains(trace, machine, 64 * KIB, 64 * KIB if costly else 2**60)
        if room_bytes:  # so that what chains read and make is dropped and swapped too
            machine = dataclasses.replace(
                machine, room_bytes=room_bytes, allowed_bytes_per_second=0
            )
        return dataclasses.replace(Planner(found.trace).choose(machine).plan, chains=found)

    runtime = on_card or snugfit.Runtime(write_limit="unlimited")
    runtime._tuning = Tuning(planner=planner, cools=False)
    with pytest.MonkeyPatch.context() as patch, runtime:
        patch.setattr(rows, "_MIN_BYTES", 64 * KIB)
        patch.setattr(chains._Finder, "_can_defer", may_defer)
        patch.setattr(chains, "_TILE_BYTES", 300 * KIB)
        patch.setattr(chains, "_PRODUCT_TILE_SHARE", 0)
        if on_card:
            runtime._gpu.vtensors.evicted_bytes = 1  # or no step would be planned
        else:
            patch.setattr(runtime._manager, "_fits_easily", lambda _: False)
        yield runtime
    assert runtime.stats().exact


def count_successes(monkeypatch):
    """How often each part of a chain has worked, in this process."""
    counts = {}
    for name in ("_defer", "_donate", "_run_tiled"):

        def spy(*args, name=name, method=getattr(ChainLauncher, name)):  # noqa: B008
            result = method(*args)
            counts[name] += result is not None and result is not False
            return result

        counts[name] = 0
        monkeypatch.setattr(ChainLauncher, name, spy)
    return counts


# Each takes a tensor of batch x length x width and the parameters, and gives another like it.
LINKS = [
    lambda x, p: x * 0.7,
    lambda x, p: x + p.bias,
    lambda x, p: (x / 3).add_(0.1),
    lambda x, p: (x * p.other[: len(x)]).sub_(p.bias).neg_(),
    lambda x, p: (x + 1).masked_fill_(p.mask[: len(x)], -2.0),
    lambda x, p: (y := x * 2) * y.sigmoid() + y,
    lambda x, p: functional.gelu(x),
    lambda x, p: functional.silu(x).tanh(),
    lambda x, p: x.softmax(-1) * 50,
    lambda x, p: x.log_softmax(-1) + 5,
    lambda x, p: x.softmax(1) * 50,
    lambda x, p: x.double().sin().float(),
    lambda x, p: (x.bfloat16() * 3 + x.bfloat16()).float(),
    lambda x, p: torch.where(x > 0, x, x * 0.1),
    lambda x, p: functional.dropout(x, 0.2),
    lambda x, p: functional.linear(x, p.weight, p.bias),
    lambda x, p: x @ p.frozen,
    lambda x, p: (x @ x.transpose(1, 2) * 0.01).softmax(-1) @ x,
    lambda x, p: (x.transpose(0, 1) * 2).transpose(0, 1).contiguous(),
    lambda x, p: (x * 3).flatten().cos().view_as(x),
    lambda x, p: x * 2 - (x * 3)[:1],
]


class Parameters:
    def __init__(self, batch, length, width):
        self.bias, self.other = torch.randn(width), torch.randn(batch, length, width)
        self.weight, self.frozen = torch.randn(2, width, width).div(width**0.5).unbind()
        self.weight, self.frozen = self.weight.clone(), self.frozen.clone()
        self.mask = torch.rand(batch, 1, width) < 0.2
        self.trained = [self.bias.requires_grad_(), self.weight.requires_grad_()]


def on_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class InterruptedStepError(Exception):
    pass


def interrupt(value, p):
    raise InterruptedStepError(value)


# None of these is in the recorded steps. Writes go through `data`, which autograd does not watch.
STRAYS = [
    lambda value, p: value.detach().numpy()[-1, ::7].tobytes(),
    lambda value, p: value.detach().numpy()[0].fill(0.25),
    lambda value, p: on_a_thread(lambda: digest(value.data + 1)),
    lambda value, p: on_a_thread(lambda: digest(value.data[-1].mul_(2))),
    lambda value, p: on_a_thread(lambda: digest(p.other.data.mul_(0.9), p.frozen.data.neg_())),
    lambda value, p: digest(value.data.sum(0)),
    lambda value, p: digest(value.data.add_(1)),
    lambda value, p: digest(p.weight.data.mul_(0.9), p.bias.data.add_(1), p.other.data.neg_()),
    lambda value, p: p.frozen.numpy()[3].fill(0),
    interrupt,
]


def random_training(seed, step, device=None):
    """With a `device`, only by ways that a GPU has."""
    with torch.device(device) if device else contextlib.nullcontext():
        return _train(seed, step, device)


def _train(seed, step, device):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1 if device else choice.choice((1, 2, 2, 3)))
    batch, length, width = choice.choice(
        ((8, 96, 384), (6, 128, 256), (7, 101, 333), (1, 512, 512))
    )
    links, p = choice.choices(LINKS, k=choice.randint(2, 7)), Parameters(batch, length, width)
    optimizer, has_targets = torch.optim.AdamW(p.trained), choice.random() < 0.6
    seen = []
    for index in range(8):
        size = batch - (index == 5 and batch > 1)  # a short batch is served by the same program
        inputs, targets = (
            torch.randn(size, length, width),
            torch.randint(-1, width, [size * length]),
        )
        stray_at = choice.randrange(len(links) + 1) if index in (3, 4, 6) else None
        stray, kept = (
            choice.choice([s for s in STRAYS if not (device and "numpy" in s.__code__.co_names)]),
            [],
        )
        try:
            with step():
                value = inputs.clone() + p.bias
                for at, link in enumerate(links):
                    if index == 7 and choice.random() < 0.3:
                        kept.append(value)
                    earlier, value = value, link(value, p)
                    if at == stray_at:
                        seen.append(stray(choice.choice((earlier, value)), p))
                    del earlier
                scores = value.view(-1, width)
                if has_targets:
                    loss = functional.cross_entropy(scores, targets, ignore_index=-1)
                else:
                    loss = scores.square().mean()
                if stray_at == len(links):
                    seen.append(stray(value, p))
                del value, scores
                loss.backward(retain_graph=index == 7)
                optimizer.step()
                seen.append(loss.item())
        except InterruptedStepError as error:
            kept.append(error.args[0])
        seen.append(digest(*kept, *p.trained, *(t.grad for t in p.trained if t.grad is not None)))
        optimizer.zero_grad()
    return repr(seen), digest(torch.get_rng_state())
