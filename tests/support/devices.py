"""Opening devices without the probe, and judging operators against float64."""

import contextlib
import functools
import random
import warnings

import pytest
import torch
from torch.nn import functional

import snugfit
from snugfit.compute.jobs.frozen import ENCODINGS
from snugfit.compute.opencl.buffers import Route
from snugfit.compute.opencl.checks import find_route
from snugfit.compute.opencl.device import Device, Program
from snugfit.compute.opencl.driver import identities
from snugfit.compute.opencl.variants import VARIANTS, family_for
from snugfit.compute.sharing import Sharing, Unmanaged
from snugfit.weights import kernels
from snugfit.weights.kernels import Layout
from snugfit.weights.operators import product

# A shared result may be this many times as far from float64 as torch's own is.
ERROR_FACTOR = 4

# In a block, of the bytes that hold a float's exponent.
_EXPONENT_PLACES = {"F32": [3], "Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209]}
_EXPONENT_PLACES |= {name: [1, 3] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}


def variants_of(family):
    return [name for name, variant in VARIANTS.items() if variant.family == family]


def open_device(family=None, route=None, variant=None):
    """By default with the family and the route that the probe would choose."""
    own_family = family_for(identity := identities()[0])
    if family == "cpu" != own_family:
        pytest.skip("this driver does not compile the CPU family")
    program = Program(variant or variants_of(family or own_family)[0])
    device = Device(identity, route or Route.COPY, program, program)
    if not route:
        find_route(device)
    return device


@contextlib.contextmanager
def sharing(device, share):
    """Even of the smallest operators."""
    shared = Sharing(device, Unmanaged(), share, min_flops=0)
    with shared.running():
        yield shared
    assert shared.device, "the device was dropped"


def train_with_device(compute):
    """Checks the gradients against plain PyTorch's. Returns the stats and the warnings."""

    def train():
        torch.manual_seed(0)
        model, batch = torch.nn.Linear(300, 300), torch.randn(300, 300)
        for _ in range(6):
            model(batch).square().mean().backward()
        return model.weight.grad

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with snugfit.Runtime(compute=compute) as runtime:
            result = train()
    assert torch.allclose(result, train(), atol=1e-6)
    return runtime.stats(), [str(warning.message) for warning in caught]


def strided(rng, *shape):
    """Random floats, in a random order of dimensions, with gaps and an offset at times."""
    order = rng.sample(range(len(shape)), len(shape))
    if len(shape) == 4 and rng.random() < 0.8:
        order = rng.choice([[0, 1, 2, 3], [0, 2, 3, 1]])
    steps = [rng.choice([1] * 6 + [2]) for _ in shape]
    leads = [rng.choice([0] * 6 + [1, 3]) for _ in shape]
    whole = torch.empty_permuted(
        [lead + n * step for lead, n, step in zip(leads, shape, steps, strict=True)], order
    ).normal_()
    return whole[tuple(slice(lead, None, step) for lead, step in zip(leads, steps, strict=True))]


def random_product(rng, most=70):
    rows, depth, columns = (rng.choice([1, 16, *rng.sample(range(2, most), 6)]) for _ in range(3))
    depth *= rng.choice([1, 1, most // 8])
    kind = rng.choice(["mm", "addmm", "bmm", "gram"])
    if kind == "gram":  # both operands are the same memory
        return lambda x: x @ x.T, [strided(rng, rows, depth)]
    if kind == "bmm":
        batches, rows = rng.choice([1, 2, 5]), rng.choice([rows, 16])
        right = strided(rng, rng.choice([1, batches]), depth, columns)
        left = strided(rng, batches, rows, depth)
        return lambda a, b: torch.bmm(a, b.expand(batches, -1, -1)), [left, right]
    operands = [strided(rng, rows, depth), strided(rng, depth, columns)]
    if kind == "mm":
        return torch.mm, operands
    bias = strided(rng, *rng.choice([(columns,), (rows, 1), (rows, columns), (1,)]))
    alpha, beta = rng.choice([(1, 1), (0.5, -2)])
    return lambda *tensors: torch.addmm(*tensors, alpha=alpha, beta=beta), [bias, *operands]


def random_convolution(rng, most=20):
    sides = rng.choice([2, 2, 2, 1])
    groups, inputs, outputs = rng.choice([(1, 3, 8), (1, 16, 16), (2, 8, 4), (16, 1, 1), (4, 1, 2)])
    kernel, stride, dilation, padding = (
        [rng.choice(choices) for _ in range(sides)]
        for choices in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 1, 3])
    )
    size = [d * (k - 1) + rng.randrange(1, most) for k, d in zip(kernel, dilation, strict=True)]
    operands = [
        strided(rng, rng.choice([1, 2, 3, 4]), groups * inputs, *size),
        strided(rng, groups * outputs, inputs, *kernel),
        *([strided(rng, groups * outputs)] * rng.randrange(2)),
    ]
    if sides == 1:
        operands[0] = operands[0].contiguous()
    convolve = functional.conv2d if sides == 2 else functional.conv1d
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return lambda *tensors: convolve(*tensors, **settings), operands


def random_attention(rng, most=40):
    count, groups, sharing_heads = (rng.choice(c) for c in ([1, 2, 3, 5], [1, 2], [1, 1, 3]))
    length, width = rng.randrange(1, most), rng.choice([4, 8, 20])
    keys = rng.choice([length, rng.randrange(1, most)])

    def heads(count_of_heads, places):
        order = rng.choice([[0, 1, 2, 3], [0, 2, 1, 3], [2, 0, 1, 3]])
        return torch.empty_permuted((count, count_of_heads, places, width), order).normal_()

    operands = [heads(groups * sharing_heads, length), heads(groups, keys), heads(groups, keys)]
    options = {"enable_gqa": sharing_heads > 1, "scale": rng.choice([None, 0.3])}
    if (kind := rng.choice(["causal", "masked", "whole"])) == "masked":
        shape = rng.choice([(length, keys), (count, 1, 1, keys), (count, 1, length, keys)])
        options["attn_mask"] = torch.rand(shape) < 0.6  # some rows see nothing
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=kind == "causal")
    return functools.partial(attend, **options), operands


def frozen_weights(rng, rows):
    """The parts and the layout of a random matrix in each encoding that a device decodes."""
    for encoding in map(kernels.available()[0].encodings.get, ENCODINGS):
        columns = 512 if encoding.block_values > 2 else 264
        layout = Layout(encoding.number, rng.choice(rows), columns, rng.choice([0, 8]))
        data = torch.randint(256, (1 + encoding.size_bytes(layout.rows * columns),)).byte()[1:]
        if encoding.name != "NF4":
            blocks = data.view(-1, encoding.block_bytes)
            blocks[:, _EXPONENT_PLACES.get(encoding.name, [1])] &= 0xBF  # so no scale is large
            yield [data], layout
            continue
        layout, count = layout._replace(scale_block=64), layout.rows * columns // 64
        yield [data, torch.randn(16), torch.randn(count).view(torch.uint8)], layout
        nested = torch.randn(273), data[:count], torch.randn(-(-count // 4)).view(torch.uint8)
        yield [data, *nested], layout._replace(outer_block=4)


def frozen_product(parts, layout, is_transposed, tokens=45):
    """With an adapter. In float64 it takes the values that the CPU decodes."""
    weights = kernels.available()[0].decode(parts, layout).double()
    weights = weights if is_transposed else weights.T

    def multiply(inputs, narrow, up):
        if inputs.dtype is torch.float32:
            return product(inputs, parts, layout, 0, is_transposed, narrow, up, None, 1.0)
        return inputs @ weights + narrow @ (up if is_transposed else up.T)

    up = torch.randn((4, layout.columns) if is_transposed else (layout.rows, 4))
    return multiply, [torch.randn(tokens, len(weights)), torch.randn(tokens, 4), up]


def with_gradients(function, operands, seed=0):
    leaves = [operand.detach().requires_grad_() for operand in operands]
    output = function(*leaves)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    return [output.detach(), *torch.autograd.grad(output, leaves, weights.to(output.dtype))]


def assert_as_close_as_torch(device, share, function, operands):
    """In the output and every gradient. Returns the `Sharing`."""
    exact = with_gradients(function, [operand.double() for operand in operands])
    own = with_gradients(function, operands)
    with sharing(device, share) as shared:
        results = with_gradients(function, operands)
    for result, plain, truth in zip(results, own, exact, strict=True):
        assert _significant_strides(result) == _significant_strides(plain)
        # A few elements can come out right by luck, so torch is granted some rounding too.
        rounding = 2 * torch.finfo().eps * (truth.norm() + 1)
        assert (result - truth).norm() <= ERROR_FACTOR * max((plain - truth).norm(), rounding)
    return shared


def check_random_cases(device, make, seeds, **sizes):
    """Returns how many of the cases both sides had a part in."""
    split = 0
    for seed in seeds:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        share = rng.choice([1.0, rng.random(), rng.random()])
        try:
            shared = assert_as_close_as_torch(device, share, *make(rng, **sizes))
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error
        assert shared.device_ops or share < 1
        split += 0 < shared.device_flops < shared.flops
    return split


def _significant_strides(tensor):
    return [(n, stride) for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
