"""Weights in bfloat16, against float32 ones with the same values."""

import copy

import pytest
import torch
import torch._dynamo  # optimizers import it on first use
from torch import nn

import snugfit
from snugfit import optim
from support.budgets import digest
from support.copies import copy_by


class Mixed(nn.Module):
    """It uses its weights through layers, through views, and in an operator of no product."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 128, padding_idx=-1)
        self.positions = nn.Parameter(torch.randn(1, 130, 128))
        self.convolution = nn.Conv1d(128, 128, 3, padding=1)
        self.attention = nn.TransformerEncoderLayer(128, 2, 128, 0.0, batch_first=True)
        self.recurrent = nn.GRU(128, 64)
        self.head = nn.Linear(128, 200)
        self.head.weight = self.embedding.weight

    def forward(self):
        hidden = self.embedding(torch.arange(190, 200).view(2, 5)) + self.positions[:, :5]
        hidden = self.attention(self.convolution(hidden.mT).mT)
        extra = (hidden @ self.embedding.weight.T).mean() + self.recurrent(hidden)[0].mean()
        return self.head(hidden).sin().mean() + extra


def compact_model():
    torch.manual_seed(0)
    optim.store_in_bfloat16((model := Mixed()).parameters())
    return model


def learn(model, optimizer, steps):
    for _ in range(steps):
        (loss := model()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item(), digest(*model.state_dict().values())


def test_losses_and_gradients_are_those_of_float32():
    model, plain = compact_model(), Mixed()
    plain.load_state_dict(state := model.state_dict())
    assert model.head.weight is model.embedding.weight
    assert sum(t.nbytes for t in state.values()) < 0.65 * sum(4 * t.numel() for t in state.values())
    for network in (model, plain):
        network().backward()
    assert torch.equal(model(), plain())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert isinstance(ours, nn.Parameter)
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "snapshot"])
def test_a_copy_goes_on_with_the_same_bits(way, tmp_path):
    def start():
        return (model := compact_model().to("cpu")), optim.Adafactor(model.parameters(), 1e-3)

    model, optimizer = start()
    first_loss, _ = learn(model, optimizer, 1)
    other = copy_by(way, model, optimizer, start, tmp_path)
    assert (result := learn(*other, 3)) == learn(model, optimizer, 3)
    assert result[0] < first_loss


def test_a_write_reaches_the_weight_or_is_refused():
    model = compact_model()
    with torch.no_grad():
        model.embedding.weight[7].fill_(2)
    assert model.state_dict()["head.weight"][7].eq(2).all()
    model().backward()
    for kind in (torch.optim.SGD, torch.optim.AdamW):
        with pytest.raises(snugfit.SnugfitError, match="Adafactor"):
            kind(model.parameters()).step()
    with pytest.raises(snugfit.SnugfitError, match="before store_in_bfloat16"):
        model.double()
    optim.Adafactor((model := Mixed()).parameters())
    with pytest.raises(snugfit.SnugfitError, match="before making the optimizer"):
        optim.store_in_bfloat16(model.parameters())


def test_hooks_and_attributes_stay():
    layer = nn.Linear(128, 128)
    layer.weight.register_hook(lambda gradient: gradient * 0)
    layer.weight.no_decay = True
    optim.store_in_bfloat16(layer.parameters())
    layer(torch.ones(128)).sum().backward()
    assert (layer.weight.no_decay, layer.weight.grad.any()) == (True, False)


def test_a_running_average_moves():
    optim.store_in_bfloat16((layer := nn.Linear(128, 128)).parameters())
    average = copy.deepcopy(layer)
    start = average.weight.detach().clone()
    for _ in range(100):
        average.weight.data.mul_(0.999).add_(layer.weight.data + 0.02, alpha=0.001)
    assert (average.weight - start).min() > 0.0018


def test_inference_mode_and_shared_memory():
    expected = (model := compact_model().eval())()
    with torch.inference_mode():
        torch.testing.assert_close(model.share_memory()(), expected)
