"""Shared operators against float64, and all else against plain PyTorch."""

import copy
import functools
import itertools
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from snugfit.compute.opencl.buffers import Route
from snugfit.compute.sharing import Sharing, Unmanaged
from support.budgets import digest
from support.devices import (
    assert_as_close_as_torch,
    check_random_cases,
    frozen_product,
    frozen_weights,
    open_device,
    random_attention,
    random_convolution,
    random_product,
    sharing,
    variants_of,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("opencl")

FAMILIES = ["cpu", "gpu"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("route", [None, Route.COPY], ids=["best route", "copying"])
def test_random_shapes_strides_and_shares(family, route):
    device = open_device(family, route)
    assert check_random_cases(device, random_attention, range(60)) > 15
    assert check_random_cases(device, random_product, range(80)) > 20
    assert check_random_cases(device, random_convolution, range(120)) > 25


@pytest.mark.parametrize("family", FAMILIES)
def test_results_span_many_tiles_and_no_variant_changes_a_bit(family):
    torch.manual_seed(0)
    cases = [
        (functional.linear, [torch.randn(1200, 270), torch.randn(530, 270), torch.randn(530)]),
        (
            lambda x, w: functional.conv2d(x, w, padding=1),
            [torch.randn(4, 32, 30, 30), torch.randn(100, 32, 3, 3)],
        ),
    ]
    digests = set()
    for variant in variants_of(family):
        device = open_device(family, variant=variant)
        if not digests:
            assert all(assert_as_close_as_torch(device, 1.0, *case).device_ops for case in cases)
        with sharing(device, 1.0):
            digests.add(digest(*(result for case in cases for result in with_gradients(*case))))
    assert len(digests) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("route", [Route.HOST_POINTER, Route.COPY])
def test_weights_at_odd_addresses(family, route):
    """As `from_pretrained` leaves them."""

    def odd(skew_bytes, *shape):
        values = torch.randn(shape)
        memory = bytearray(skew_bytes) + values.numpy().tobytes()
        return torch.frombuffer(memory, dtype=torch.float32, offset=skew_bytes).view(shape)

    device = open_device(family, route)
    for function, operands, shared_ops in (
        (functional.linear, [torch.randn(32, 40), odd(1, 48, 40), odd(2, 48)], 3),
        (functional.conv2d, [torch.randn(2, 16, 9, 9), odd(3, 16, 16, 3, 3), odd(1, 16)], 2),
    ):
        assert assert_as_close_as_torch(device, 0.5, function, operands).device_ops == shared_ops


@pytest.mark.parametrize("family", FAMILIES)
def test_frozen_weights_are_decoded_on_the_device(family):
    device, rng = open_device(family), random.Random(0)
    for weights, is_transposed in itertools.product(frozen_weights(rng, [24, 72, 536]), [0, 1]):
        case = frozen_product(*weights, bool(is_transposed))
        assert assert_as_close_as_torch(device, rng.choice([0.5, 1.0]), *case).device_ops >= 2


def test_short_launches_change_no_bit():
    torch.manual_seed(0)
    cases = [
        (functional.linear, [torch.randn(700, 600), torch.randn(90, 600), torch.randn(90)]),
        (functional.scaled_dot_product_attention, [torch.randn(1, 2, 700, 8) for _ in range(3)]),
    ]
    device, outcomes, launches = open_device("gpu"), [], Counter()

    def cut(work, cut=device.pace.cut):
        launches[device.pace.max_flops] += len(spans := list(cut(work)))
        return spans

    device.pace.cut = cut
    for max_flops in (1e15, 1e3):
        device.pace.max_flops, device.pace.learn = max_flops, lambda *_: None
        with sharing(device, 1.0):
            outcomes.append(digest(*(result for case in cases for result in with_gradients(*case))))
    assert outcomes[0] == outcomes[1]
    assert launches[1e3] > 3 * launches[1e15]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo().min])
def test_rows_that_a_finite_mask_hides_whole_are_as_in_torch(family, lowest):
    """As left padding gives them. float64 is no judge here."""
    torch.manual_seed(0)
    mask, operands = torch.zeros(20, 20), [torch.randn(2, 2, 20, 8) for _ in range(3)]
    mask[:5] = mask[:, :5] = lowest
    attend = functools.partial(functional.scaled_dot_product_attention, attn_mask=mask)
    expected = with_gradients(attend, operands)
    with sharing(open_device(family), 1.0) as shared:
        torch.testing.assert_close(with_gradients(attend, operands), expected, rtol=0, atol=1e-4)
    assert shared.device_ops == 2


@pytest.mark.parametrize(("count", "length", "keys"), [(600, 49, 49), (2, 64, 20_000)])
def test_tiny_sequences_and_endless_rows_stay_on_the_cpu(count, length, keys):
    queries, values = torch.randn(count, 1, length, 32), torch.randn(count, 1, keys, 32)
    with (shared := Sharing(open_device(), Unmanaged(), 0.5)).running():
        functional.scaled_dot_product_attention(queries, values, values)
        functional.scaled_dot_product_attention(*[torch.randn(2, 8, 256, 32)] * 3)
    assert shared.device_ops == 1


def test_a_long_sum_stays_accurate():
    torch.manual_seed(0)
    operands = [torch.rand(16, 200_000), torch.rand(200_000, 16)]
    assert assert_as_close_as_torch(open_device(), 1.0, torch.mm, operands).device_ops == 3


def test_copies_give_the_same_bits_and_are_counted():
    left, right, outcomes = torch.randn(64, 50), torch.randn(50, 30), []
    for route in (Route.HOST_POINTER, Route.COPY):
        with sharing(open_device(route=route), 0.5) as shared:
            outcomes.append((digest(left @ right), shared.moved_bytes))
    result_bytes = 32 * 30 * 4
    assert outcomes[0][1] == 0
    assert outcomes[1] == (outcomes[0][0], left.nbytes // 2 + right.nbytes + 2 * result_bytes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_nan_reaches_only_the_results_that_depend_on_it(family):
    images, weight = torch.randn(2, 4, 12, 12), torch.randn(8, 4, 3, 3)
    images[0, 1, 3, 11], images[1, 0, 0, 0] = torch.nan, torch.inf
    expected = functional.conv2d(images.double(), weight.double(), padding=1)
    with sharing(open_device(family), 1.0) as shared:
        torch.testing.assert_close(
            functional.conv2d(images, weight, padding=1), expected.float(), equal_nan=True
        )
    assert shared.device_ops == 1


def test_anything_else_passes_through_untouched():
    x, images = torch.randn(32, 32), torch.randn(2, 4, 6, 6, 6)
    nans, sparse = torch.full((32, 32), torch.nan), x.to_sparse()

    def under_autocast():
        with torch.autocast("cpu"):
            return x @ x

    calls = [
        lambda: x.double() @ x.double(),
        lambda: x.long() @ x.long(),
        lambda: x.cfloat() @ x.cfloat().conj(),
        lambda: torch.mm(sparse, x),
        lambda: torch.mm(x[:, :0], x[:0]),
        lambda: torch.mm(x, x, out=torch.empty(0)),
        lambda: torch.addmm(nans, x, x, beta=0),
        lambda: torch.addmm(x, nans, x, alpha=0),
        lambda: torch.tensor(torch.mm(x.to("meta"), x.to("meta")).shape),
        lambda: functional.conv3d(images, images[:, :, :3, :3, :3]),
        lambda: functional.conv_transpose2d(images[..., 0], images[0, :, :2, :3, :3]),
        under_autocast,
    ]
    expected = [digest(call()) for call in calls]
    with sharing(open_device(), 1.0) as shared:
        assert [digest(call()) for call in calls] == expected
    assert shared.device_ops == 0


def test_torch_raises_its_own_errors():
    x, images = torch.randn(32, 20), torch.randn(2, 4, 6, 6)
    calls = [
        lambda: x @ x,
        lambda: x @ x.T.double(),
        lambda: torch.mm(x[0], x.T),
        lambda: torch.addmm(x, x, x.T),
        lambda: torch.bmm(x[None], x.T.expand(2, -1, -1)),
        lambda: functional.conv2d(images, torch.randn(4, 3, 3, 3)),
        lambda: functional.conv2d(images, torch.randn(4, 4, 9, 9)),
        lambda: functional.conv2d(images, images, torch.randn(3)),
        lambda: functional.conv2d(images, images, stride=0),
    ]

    def message(call):
        with pytest.raises(RuntimeError) as raised:
            call()
        return str(raised.value)

    expected = list(map(message, calls))
    with sharing(open_device(), 1.0):
        assert list(map(message, calls)) == expected


def test_a_part_that_torch_refuses_is_redone_whole(monkeypatch):
    def refuse(*_, out):
        raise RuntimeError("grad_weight must be contiguous")

    x = torch.randn(64, 64)
    expected = x @ x
    monkeypatch.setattr(torch, "mm", refuse)
    with sharing(open_device(), 0.5):
        assert torch.equal(x @ x, expected)


def test_small_operators_are_left_alone_and_so_is_all_after_the_block():
    small, large = torch.randn(200, 200), torch.randn(300, 300)
    shared = Sharing(open_device(), Unmanaged(), 0.5)
    with shared.running():
        small @ small
        assert shared.device_ops == 0
        large @ large
    large @ large
    assert shared.device_ops == 1


def test_second_gradients_transforms_and_inference_mode():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 32))
    images = torch.randn(32, 4, 6, 6)

    def work(model):
        inputs = images.clone().requires_grad_()
        [slope] = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        slope.square().sum().backward()
        mapped = torch.func.vmap(model)(images.view(2, 16, 4, 6, 6))
        with torch.inference_mode():
            return [model(images), mapped, *(p.grad for p in model.parameters())]

    expected = work(copy.deepcopy(model))
    with sharing(open_device(), 0.5) as shared:
        torch.testing.assert_close(work(model), expected, rtol=1e-4, atol=1e-4)
    assert shared.device_ops > 8


def test_an_interrupt_waits_for_the_device(monkeypatch):
    """Otherwise it would go on writing to memory that has been freed."""
    results = []

    def interrupt(*_, out):
        results.append(torch.empty(0).set_(out.untyped_storage()))
        raise KeyboardInterrupt

    x = torch.ones(1024, 1024)
    monkeypatch.setattr(torch, "mm", interrupt)
    with sharing(open_device(), 0.75), pytest.raises(KeyboardInterrupt):
        x @ x
    assert results[0][768 * 1024 - 1] == 1024
