"""Recording, recomputing and tiling keep each operator's results, over torch's own samples."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import snugfit
from snugfit.torch_internals import interceptor
from support.budgets import digest
from support.second_runs import SecondRuns

# Their results hold memory that was never written, or they need CUDA.
LEFT_OUT = ("empty", "resize", "jiterator")
SHARDS = 2


def outcome(operator, sample):
    torch.manual_seed(0)
    inputs = [
        t for t in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(t)
    ]
    try:
        results = tree_leaves(operator(sample.input, *sample.args, **sample.kwargs))
        tensors = [r.to_dense() for r in results if torch.is_tensor(r)]
        losses = [t.abs().sum() for t in tensors if t.requires_grad]
        leaves = [t for t in inputs if t.requires_grad]
        gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()
    except (RuntimeError, NotImplementedError) as error:
        return type(error)
    tensors += [gradient.to_dense() for gradient in gradients if gradient is not None]
    others = [repr(result) for result in results if not torch.is_tensor(result)]
    return (
        digest(*tensors, torch.get_rng_state()),
        [(t.dtype, t.shape, t.stride()) for t in tensors],
        others,
    )


def sweep(operators, most_samples=12):
    outcomes = {}
    for operator in operators:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        # `sample_inputs` would inspect the call stack, which takes longer than the operators do.
        samples = operator.sample_inputs_func(
            operator, "cpu", torch.float32, operator.supports_autograd
        )
        chosen = itertools.islice(samples, most_samples)
        outcomes[operator.full_name] = [outcome(operator, sample) for sample in chosen]
    return outcomes


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_operator(shard):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    operators = [
        operator
        for operator in op_db[shard::SHARDS]
        if operator.supports_dtype(torch.float32, "cpu")
        and not any(word in operator.name for word in LEFT_OUT)
    ]
    expected = sweep(operators)
    with snugfit.Runtime() as runtime, runtime.step():
        traced = sweep(operators)
        assert len(runtime._manager.loop._recorder.events) > 10_000
    different = [
        operator
        for operator in operators
        if traced[operator.full_name] != expected[operator.full_name]
    ]
    # A few differ from one plain run to the next, such as least squares with pivoting.
    steady = [
        op.full_name for op in different if all(sweep([op]) == sweep([op]) for _ in range(20))
    ]
    assert len(operators) > 250
    assert len(different) <= 2
    assert steady == []

    torch.set_num_threads(1)  # as for these small operators, whose tiles are cut by thread
    with snugfit.Runtime() as runtime:
        second_runs = interceptor().handler = SecondRuns(runtime._manager.tiler)
        sweep(operators, most_samples=5)
    assert second_runs.wrong == set()
    assert min(len(second_runs.tried[way]) for way in ("_recomputed", "_tiled")) > 80


def conditional(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def compiled(x):
    return torch.compile(lambda v: (v @ v).sin(), backend="aot_eager")(x)


def vectorised(x):
    return torch.vmap(torch.func.grad(lambda row: row.sin().prod()))(x)


def second_order(x):
    return torch.func.hessian(lambda row: (row * 0.3).sin().sum() / 3)(x[0])


def jit_traced(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(lambda v: v * 2, x)(x)


def under_a_mode(x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        product = x @ x
    return product * counter.get_total_flops()


def forward_mode(x):
    return torch.func.jvp(torch.tanh, (x,), (x,))[1]


def checkpointed(x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(lambda v: torch.dropout(v @ v, 0.5, True).sin(), x, use_reentrant=False)


@pytest.mark.parametrize(
    "function",
    [
        conditional,
        compiled,
        vectorised,
        second_order,
        jit_traced,
        under_a_mode,
        forward_mode,
        checkpointed,
    ],
)
def test_transforms(function):
    def run():
        torch.manual_seed(0)
        x = torch.randn(128, 128, requires_grad=True)
        y = function(x)
        return digest(y, *torch.autograd.grad(y.sum(), x))

    with snugfit.Runtime() as runtime, runtime.step():
        traced = run()
    torch.compiler.reset()
    assert traced == run()
