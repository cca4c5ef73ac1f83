"""Small models with large activations, and a training loop to run with and without snugfit."""

import contextlib

import torch
from torch import nn

from support.budgets import digest, tight
from support.processes import in_child


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(32, 64, batch_first=True)
        self.second = nn.GRU(64, 128, num_layers=3, dropout=0.1, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, inputs):
        return self.head(self.second(self.first(inputs)[0])[0].mean(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4000, 96)
        layer = nn.TransformerEncoderLayer(96, 4, 384, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
        self.head = nn.Linear(96, 4000, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def convolutional():
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.1)

    layers = [layer for inputs in (3, *[8] * 11) for layer in block(inputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


def wide():
    """Its weights, gradients and optimizer state are what does not fit."""
    return nn.Sequential(
        *(layer for _ in range(14) for layer in (nn.Linear(1100, 1100), nn.Tanh()))
    )


# Each with its batch of a given length.
MODELS = {
    "convolutional": (convolutional, lambda length: torch.randn(32, 3, length, 64)),
    "transformer": (Transformer, lambda length: torch.randint(4000, (32, length))),
    "recurrent": (Recurrent, lambda length: torch.randn(256, length, 32)),
    "wide": (wide, lambda length: torch.randn(length, 1100)),
}


def train(
    step,
    name,
    *,
    optimizer="adamw",
    lengths=(64,) * 4,
    accumulate=1,
    clip=False,
    autocast=False,
    device="cpu",
    **variant,
):
    """Returns all that must equal plain PyTorch's."""
    torch.manual_seed(0)
    build, make_batch = MODELS[name]
    model = build().to(device)
    if optimizer == "sgd":
        updater = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, **variant)
    else:
        updater = torch.optim.AdamW(model.parameters(), 1e-3, **variant)
    losses = []
    for index, length in enumerate(lengths, start=1):
        inputs = make_batch(length).to(device)
        with step():
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = nn.functional.cross_entropy(
                    model(inputs), torch.randint(10, inputs.shape[:1]).to(device)
                )
            loss.backward()
            if index % accumulate == 0:
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                updater.step()
                updater.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():  # evaluation, outside any step
        outputs = model.eval()(make_batch(lengths[0]).to(device))
    random_state = digest(torch.get_rng_state(), torch.rand(4, device=device))
    return losses, digest(outputs, *model.state_dict().values()), random_state


def assert_same_as_plain(work, room_mib=160, **tuning):
    """`work(step)` must return the same under a tight budget. Returns the runtime."""
    expected = in_child(work, contextlib.nullcontext)
    with tight(room_mib, **tuning) as runtime:
        assert work(runtime.step) == expected
    return runtime
