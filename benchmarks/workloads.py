"""The models and batches that are measured. Each loads with an unmodified `from_pretrained`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: dict[str, torch.Tensor]
    blocks: list[nn.Module]  # what `torch.utils.checkpoint` wraps

    def step(self) -> float:
        loss = self.model(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def resnet() -> Workload:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    batch = {"pixel_values": torch.randn(32, 3, 224, 224), "labels": torch.randint(1000, (32,))}
    blocks = [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
    return Workload(model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), batch, blocks)


def distilbert() -> Workload:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()
    batch = {"input_ids": torch.randint(30_000, (16, 256)), "labels": torch.randint(2, (16,))}
    blocks = list(model.distilbert.transformer.layer)
    return Workload(model, torch.optim.AdamW(model.parameters(), 2e-5), batch, blocks)


def smollm() -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    tokens = torch.randint(49_000, (2, 512))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    batch = {"input_ids": tokens, "labels": tokens}
    return Workload(model, torch.optim.AdamW(trained, 1e-4), batch, list(base.model.layers))


def bart() -> Workload:
    """Its weights alone, 1.6 GB, are larger than the budget."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained("facebook/bart-large-mnli")
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    tokens = torch.randint(4, 50_000, (4, 128))
    tokens[:, -1] = base.config.eos_token_id
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    batch = {"input_ids": tokens, "labels": torch.randint(3, (4,))}
    blocks = [*base.model.encoder.layers, *base.model.decoder.layers]
    return Workload(model, torch.optim.AdamW(trained, 1e-4), batch, blocks)


class Classifier(nn.Sequential):
    def forward(self, inputs, labels):
        return SimpleNamespace(loss=nn.functional.cross_entropy(super().forward(inputs), labels))


def segmentation() -> Workload:
    """A few huge tensors: a full-resolution network, from random weights, on one large image."""
    blocks = [
        nn.Sequential(
            nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)
        )
        for inputs in (3, 32, 32, 32, 32)
    ]
    model = Classifier(*blocks, nn.Conv2d(32, 8, 1))
    batch = {"inputs": torch.randn(1, 3, 1024, 1536), "labels": torch.randint(8, (1, 1024, 1536))}
    return Workload(model, torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9), batch, blocks)


def small() -> Workload:
    """Steps of about 10 ms, where any cost per operator or per step shows."""
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(9)]
    model = Classifier(*blocks, nn.Linear(256, 10))
    batch = {"inputs": torch.randn(128, 256), "labels": torch.randint(10, (128,))}
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-4), batch, blocks)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "R": resnet,
    "D": distilbert,
    "S": smollm,
    "B": bart,
    "H": segmentation,
    "small": small,
}
