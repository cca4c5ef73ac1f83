"""Real training runs. Each yields its model and optimizer whenever a save is due."""

import csv
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.workloads import smollm

SAVES = 16

Moment = tuple[nn.Module, torch.optim.Optimizer]


def minilm(banking77: Path) -> Iterator[Moment]:
    """AdamW at 2e-5, batches of 8 x 32 tokens, a save every 20 steps."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with open(banking77 / "train.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenize = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    for batches in torch.randperm(len(rows))[: SAVES * 20 * 8].view(SAVES, 20, 8).tolist():
        for batch in batches:
            texts = [rows[index]["text"] for index in batch]
            labels = torch.tensor([classes.index(rows[index]["category"]) for index in batch])
            tokens = tokenize(
                texts, padding="max_length", truncation=True, max_length=32, return_tensors="pt"
            )
            _update(optimizer, model(**tokens, labels=labels).loss)
        yield model, optimizer


def cnn() -> Iterator[Moment]:
    """SGD with momentum 0.9 on digits: 300 steps at 1e-2, then a save every 50 steps at 1e-4."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)

    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    model = nn.Sequential(
        *(block(1, 64), block(64, 128), nn.MaxPool2d(2)),
        *(block(128, 256), block(256, 256), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 320), nn.ReLU(), nn.Linear(320, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)

    def train(steps: int) -> None:
        for batch in torch.randint(len(labels), (steps, 32)):
            _update(optimizer, nn.functional.cross_entropy(model(images[batch]), labels[batch]))

    train(300)
    optimizer.param_groups[0]["lr"] = 1e-4
    for _ in range(SAVES):
        train(50)
        yield model, optimizer


def lora() -> Iterator[Moment]:
    """Workload S, with a save after every step."""
    workload = smollm()
    for _ in range(SAVES):
        workload.step()
        yield workload.model, workload.optimizer


def lora_base() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


def _update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
