"""Operators that are larger than the room run in tiles, and say so if that can change a bit."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import snugfit
from snugfit.memory.tiling.tiler import Tiler
from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import in_child

ROOM_MIB = 72


def noise(*shape):
    """Made in parts, since a random operator is never tiled."""
    with torch.no_grad():
        return torch.randn(shape[0], *[1] * (len(shape) - 1)).mul(torch.randn(shape[1:])).sin_()


def fingerprint(tensor):
    """Its bits, its layout and a sample of its values, all without much memory."""
    tensor = tensor.detach()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return digest(*flat.split(2**19)), tensor.stride(), flat[:: len(flat) // 50 + 1].tolist()


def with_gradients(function, *inputs):
    result = function(*(tensor.requires_grad_() for tensor in inputs))
    weights = torch.arange(result.shape[-1]).cos() if result.dim() else 1
    return [result, *torch.autograd.grad(result, inputs, torch.ones_like(result).mul_(weights))]


def updated(optimizer, **options):
    weight = nn.Parameter(noise(3001, 3001))
    updater = optimizer([weight], 0.1, **options)
    for _ in range(2):
        weight.grad = noise(3001, 3001)
        updater.step()
    return [weight]


def batch_norm():
    norm = nn.BatchNorm2d(24)
    return [*with_gradients(norm, noise(6, 24, 250, 251)), norm.running_mean, norm.running_var]


def vocabulary_loss():
    targets = torch.randint(-1, 40_000, (500,))
    return with_gradients(
        lambda scores: functional.cross_entropy(scores, targets, ignore_index=-1),
        noise(500, 40_000),
    )


def lstm(steps, batch, **options):
    layer, inputs = nn.LSTM(16, 64, **options), noise(steps, batch, 16).requires_grad_()
    outputs, (_, cells) = layer(inputs)
    loss = outputs[::7].square().mean() + cells.mean()
    return [outputs, cells, *torch.autograd.grad(loss, [inputs, *layer.parameters()])]


def embedding():
    indexes = torch.randint(80_000, (30, 40))
    return with_gradients(lambda table: functional.embedding(indexes, table), noise(80_000, 256))


EXACT = {
    "activations": lambda: with_gradients(
        lambda x: functional.gelu(x.sigmoid()), noise(3001, 3001)
    ),
    "transposed": lambda: [noise(3001, 3001).t().contiguous() * torch.randn(3001)],
    "to-channels-last": lambda: [
        noise(1, 3, 1800, 1800).contiguous(memory_format=torch.channels_last)
    ],
    "eight-threads": lambda: torch.set_num_threads(8) or [noise(11_000, 1001).sigmoid()],
    "by-rows-in-16-bits": lambda: [
        noise(3, 3000, 3000).bfloat16() / torch.tensor([1001, 777, 333]).view(3, 1, 1)
    ],
    "adamw": lambda: updated(torch.optim.AdamW),
    "sgd": lambda: updated(torch.optim.SGD, momentum=0.9),
    "softmax": lambda: with_gradients(lambda x: x.softmax(-1), noise(3, 100, 30_011)),
    "vocabulary-loss": vocabulary_loss,
    "batch-norm": batch_norm,
    "layer-norm": lambda: with_gradients(lambda x: torch.layer_norm(x, [999]), noise(9000, 999)),
    "pooling": lambda: with_gradients(nn.MaxPool2d(3, 2, 1), noise(1, 36, 500, 501)),
    "embedding": embedding,
    "into-an-empty-output": lambda: [torch.sigmoid(noise(3001, 3001), out=torch.empty(0))],
    "into-an-input": lambda: [torch.add(x := noise(3001, 3001), noise(3001, 3001), out=x)],
}

INEXACT = {
    "wide-product": lambda: with_gradients(functional.linear, noise(300, 16), noise(70_000, 16)),
    "large-weight": lambda: with_gradients(torch.mm, noise(8, 4500), noise(4500, 4500)),
    "product-into-an-output": lambda: [
        torch.mm(noise(300, 16), noise(16, 70_000), out=torch.empty(0))
    ],
    "product-into-its-bias": lambda: [
        torch.addmm(x := noise(300, 70_000), noise(300, 16), noise(16, 70_000), out=x)
    ],
    "convolution": lambda: with_gradients(torch.conv2d, noise(9, 8, 350, 350), noise(8, 8, 3, 3)),
    "one-image": lambda: with_gradients(
        torch.conv2d, noise(1, 128, 250, 250), noise(128, 128, 1, 1)
    ),
    "lstm": lambda: lstm(200, 64),
    "lstm-both-ways": lambda: lstm(8000, 2, bidirectional=True),
    "half-mean": lambda: [noise(6000, 6000).abs_().half().mean()],
    "norm-for-clipping": lambda: [torch.linalg.vector_norm(noise(4500, 4500))],
}


def outcome(step, make):
    torch.manual_seed(0)
    with step():
        return list(map(fingerprint, make()))


@pytest.mark.parametrize("name", EXACT)
def test_every_bit_is_kept(name):
    expected = in_child(outcome, contextlib.nullcontext, EXACT[name])
    with runtime_with_room(ROOM_MIB) as runtime, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in tiles")
        assert outcome(runtime.step, EXACT[name]) == expected
    stats = runtime.stats()
    assert stats.tiled_ops > 0
    assert stats.exact
    assert kernel_peak_bytes() <= stats.budget_bytes


@pytest.mark.parametrize("name", INEXACT)
def test_other_tilings_are_close_and_reported_once(name):
    expected = in_child(outcome, contextlib.nullcontext, INEXACT[name])
    with pytest.warns(snugfit.SnugfitWarning) as caught, runtime_with_room(ROOM_MIB) as runtime:
        actual = outcome(runtime.step, INEXACT[name])
    assert sum("runs in tiles" in str(warning.message) for warning in caught) == 1
    assert not runtime.stats().exact
    assert runtime.stats().inexact_cause == "operators ran in tiles"
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
    for (_, strides, values), (_, plain_strides, plain) in zip(actual, expected, strict=True):
        assert strides == plain_strides
        assert values == pytest.approx(plain, abs=2e-3 * max(map(abs, plain)))


def test_an_lstms_backward_pass_is_cut_after_a_whole_forward_pass(monkeypatch):
    """Few budgets fall between the two passes' needs, so the tiler is told that this one does."""

    def known_need(tiler, info, args):
        return 2**26 * (info.name == "mkldnn_rnn_layer_backward" and len(args[0]) == 40)

    expected = in_child(outcome, contextlib.nullcontext, lambda: lstm(40, 16))
    monkeypatch.setattr(Tiler, "known_need", known_need)
    warns = pytest.warns(snugfit.SnugfitWarning, match="rnn_layer_backward does not fit")
    with warns, runtime_with_room(ROOM_MIB) as runtime:
        actual = outcome(runtime.step, lambda: lstm(40, 16))
    assert actual[:2] == expected[:2]
    for (*_, values), (*_, plain) in zip(actual, expected, strict=True):
        assert values == pytest.approx(plain, abs=1e-4 * max(map(abs, plain)))


def test_a_result_for_another_device_is_not_joined_on_the_cpu():
    with runtime_with_room(ROOM_MIB), pytest.raises(snugfit.BudgetError, match="to_copy"):
        noise(4500, 4500).to("meta")


MISTAKES = {
    "single memory location": lambda a: a.add_(a.T),
    "more than one element": lambda a: a[:1].expand_as(a).add_(a),
    "input tensor and the written-to": lambda a: torch.neg(a[1:], out=a[:-1]),
    "Expected out tensor to have dtype": lambda a: torch.mm(a, a, out=torch.empty(0).double()),
    "must match the size": lambda a: a + a[:1500],
    "cannot be multiplied": lambda a: a @ a[:1500],
    "could not infer output dtype": lambda a: a.view(torch.int32).mean(),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_the_error_of_plain_pytorch(words):
    with runtime_with_room(ROOM_MIB):
        matrix = noise(4500, 4500)
        before = fingerprint(matrix)
        with pytest.raises(RuntimeError, match=words):
            MISTAKES[words](matrix)
        assert fingerprint(matrix) == before


def test_what_fits_is_not_tiled():
    with runtime_with_room(ROOM_MIB) as runtime, runtime.step():
        with_gradients(torch.mm, noise(2000, 2000), noise(2000, 30))
    assert (runtime.stats().tiled_ops, runtime.stats().exact) == (0, True)


def test_a_loss_gradient_takes_no_room_and_no_writes():
    """Three matrices of scores would not fit."""

    def work(step):
        torch.manual_seed(0)
        hidden, targets = noise(60, 1).requires_grad_(), torch.randint(200_000, (60,))
        for _ in range(5):
            with step():
                functional.cross_entropy(hidden + torch.arange(200_000).sin(), targets).backward()
        return digest(hidden.grad)

    expected = in_child(work, contextlib.nullcontext)
    with runtime_with_room(144, write_limit=0) as runtime:
        assert work(runtime.step) == expected
    stats = runtime.stats()
    assert (stats.tiled_ops, stats.swap_written_bytes - stats.learning_written_bytes) == (0, 0)
