"""An ordinary training script, which knows nothing of snugfit. Both print the same:

python examples/plain_script.py
snugfit run --memory 600MiB examples/plain_script.py
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_data(count: int, pixels: int) -> TensorDataset:
    """Noise, with one of its three channels brighter."""
    labels = torch.randint(3, (count,))
    images = torch.randn(count, 3, pixels, pixels)
    return TensorDataset(images + nn.functional.one_hot(labels, 3)[..., None, None], labels)


def make_model() -> nn.Module:
    layers = []
    for inputs in (3, *[8] * 11):
        layers += [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batches", type=int, default=8, help="in an epoch")
    parser.add_argument("--pixels", type=int, default=128)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(0)
    data = make_data(32 * options.batches, options.pixels)
    training = DataLoader(data, 32, shuffle=True, num_workers=options.workers)
    held_out = DataLoader(make_data(64, options.pixels), 32)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    for epoch in range(1, options.epochs + 1):
        model.train()
        for images, labels in training:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(images).argmax(1) == labels).sum() for images, labels in held_out)
        print(f"epoch {epoch}: loss {loss.item():.6f}, {right} of 64 right")

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main()
