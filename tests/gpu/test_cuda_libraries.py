"""What no stand-in has: cuDNN, fused attention, the allocator's modes, and other people's code."""

import functools
import os

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.recipes.determinism import deterministic
from snugfit.units import MIB
from support.budgets import digest
from support.cards import slow_link
from support.chains import chain
from support.processes import in_child
from support.training import train


@pytest.fixture
def card(cuda_card):
    return cuda_card


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT"])
@pytest.mark.usefixtures("real_card")
def test_attention_with_dropout_is_recomputed(card, backend):
    def attend(value):
        return nn.functional.scaled_dot_product_attention(value, value, value, dropout_p=0.2)

    def work(step, device):
        torch.manual_seed(0)
        weight = card.pattern(4).view(16, 8, 128, 64).half().requires_grad_()
        for _ in range(3):
            with step(), sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
                chain(weight, attend, 40).sum().backward()
        return digest(weight.grad, torch.rand(4, device=device))

    assert card.assert_same_as_plain(work, 80, planner=slow_link).stats().recomputed_ops > 0


@pytest.mark.usefixtures("real_card")
def test_a_recomputation_leaves_the_dropout_of_an_rnn_alone(card):
    def work(step, device):
        torch.manual_seed(0)
        rnn = nn.LSTM(256, 256, num_layers=2, dropout=0.3).to(device)
        weight = card.pattern(2).requires_grad_()
        for _ in range(4):
            with step():
                noisy = chain(weight, lambda value: nn.functional.dropout(value, 0.1).sin(), 60)
                rnn(noisy.view(-1, 8, 256)[:16])[0].sum().backward()
        return digest(weight.grad, *(parameter.grad for parameter in rnn.parameters()))

    assert card.assert_same_as_plain(work, 120, planner=slow_link).stats().recomputed_ops > 0


def test_mixed_precision_with_a_scaler(card):
    def work(step, device):
        torch.manual_seed(0)
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(8)]
        model, scaler = nn.Sequential(*layers).to(device), torch.GradScaler(device)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            with step():
                with torch.autocast(device):
                    loss = model(torch.randn(16, 128, 256, device=device)).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return digest(*model.parameters())

    card.assert_same_as_plain(work, 120)


@pytest.mark.parametrize("gpu_mib", [94, 102, 110])
def test_expandable_segments_stay_within_the_budget(card, gpu_mib):
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    card.assert_same_as_plain(functools.partial(train, name="wide", lengths=(8,) * 3), gpu_mib)
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_from_pretrained_onto_a_gpu_that_cannot_hold_the_model(card, tmp_path):
    import transformers

    def save():
        sizes = {"num_hidden_layers": 5, "vocab_size": 1000}
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)

    def work(step, device):
        model = transformers.AutoModel.from_pretrained(
            tmp_path, device_map=device, use_kernels=False
        )
        assert sum(weight.nbytes for weight in model.parameters()) > 120 * MIB
        with torch.no_grad():
            return digest(model(torch.arange(64, device=device)[None]).pooler_output)

    in_child(save)
    card.assert_same_as_plain(work, 100)


def test_a_loader_with_workers_and_pinned_batches(card):
    def work(step, device):
        torch.manual_seed(0)
        weight = card.pattern(2).requires_grad_()
        batches = torch.utils.data.DataLoader(
            torch.rand(4, len(weight)), num_workers=2, pin_memory=True
        )
        for batch in batches:
            with step():
                chain(weight * batch.to(device, non_blocking=True), links=30).sum().backward()
        return digest(weight.grad)

    card.assert_same_as_plain(work, 48)


def test_a_recipe_is_deterministic_where_it_can_be(card):
    card.open()
    torch.use_deterministic_algorithms(False)
    images = torch.rand(2, 3, 9, 9, device="cuda", requires_grad=True)

    def train_with(*sizes):
        with deterministic(images.device):
            for pixels in sizes:
                assert torch.are_deterministic_algorithms_enabled()
                nn.functional.adaptive_avg_pool2d(images, pixels).sum().backward()

    with pytest.warns(UserWarning, match="needs adaptive_avg_pool2d_backward") as caught:
        train_with(1, 1, 2, 3)  # the kernel with no such form comes late
    assert len(caught) == 1
    assert images.grad.sum().item() == pytest.approx(6 * (1 + 1 + 4 + 9))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT"])
@pytest.mark.usefixtures("real_card")
@pytest.mark.filterwarnings("error:.*non-deterministic")
def test_a_recipe_has_the_deterministic_gradient_of_attention(card, backend):
    def gradient():
        value = card.pattern(2).view(1, 2, 4096, 64).half().requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            nn.functional.scaled_dot_product_attention(value, value, value).sum().backward()
        return digest(value.grad)

    card.open()
    expected = gradient()
    torch.use_deterministic_algorithms(False)
    with deterministic(torch.device("cuda")):
        assert gradient() == expected
