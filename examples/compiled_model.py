"""A model that uses `torch.compile`, under a budget. It runs eagerly, and snugfit says so once.

python examples/compiled_model.py --memory 600MiB
"""

import argparse

import torch
from torch import nn

import snugfit


@torch.compile
def mean_squared_error(predicted: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    return (predicted - wanted).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--memory", default="600MiB")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()

    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(64, 2, 512, batch_first=True) for _ in range(6))
    model = torch.compile(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())

    with snugfit.Runtime(options.memory) as runtime:
        for step in range(1, options.steps + 1):
            tokens = torch.randn(options.batch_size, 128, 64)
            with runtime.step():
                loss = mean_squared_error(model(tokens), tokens.flip(2))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.6f}")
    print(runtime.stats())


if __name__ == "__main__":
    main()
