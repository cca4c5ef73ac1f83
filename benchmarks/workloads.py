"""The models and batches that are measured. Each loads with an unmodified `from_pretrained`."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Batch = dict[str, torch.Tensor]


class Sampler:
    """The random data of one step. Its own generator leaves the model's random state alone."""

    def __init__(self, step: int, growth: float) -> None:
        self._step, self.growth = step, growth
        self._generator = torch.Generator().manual_seed(step)

    def length(self, first: int) -> int:
        return first + self._step * max(round(first * self.growth), 1) if self.growth else first

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, stop: int, *shape: int, start: int = 0) -> torch.Tensor:
        return torch.randint(start, stop, shape, generator=self._generator)


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    make_batch: Callable[[Sampler], Batch]
    blocks: Sequence[nn.Module] = ()  # what `torch.utils.checkpoint` wraps
    growth: float = 0  # of `Sampler.length` in each step, as a share of the first
    batches: int = 0

    def next_batch(self) -> Batch:
        """A new one each time, in the same order in every process."""
        self.batches += 1
        return self.make_batch(Sampler(self.batches - 1, self.growth))

    def checkpoint_blocks(self) -> None:
        for block in self.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def step(self) -> float:
        return self.train(self.next_batch())

    def train(self, batch: Batch) -> float:
        loss = self.model(**batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def digest(self) -> str:
        digest = hashlib.sha256(torch.get_rng_state().numpy())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().reshape(-1).numpy())
        return digest.hexdigest()


class Classifier(nn.Sequential):
    def forward(self, inputs, labels):
        return SimpleNamespace(loss=nn.functional.cross_entropy(super().forward(inputs), labels))


def labelled(classes: int, *shape: int, name: str = "inputs") -> Callable[[Sampler], Batch]:
    return lambda data: {name: data.normal(*shape), "labels": data.integers(classes, shape[0])}


# How each published model differs from its family's default, for a machine with no network.
_SHAPES = {
    "microsoft/resnet-50": {"model_type": "resnet", "num_labels": 1000},
    "distilbert/distilbert-base-uncased": {"model_type": "distilbert"},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_hidden_layers": 30,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "vocab_size": 49152,
    },
}


def _load(auto_class, name: str, pretrained: bool) -> nn.Module:
    from transformers import AutoConfig

    if pretrained:
        return auto_class.from_pretrained(name, dtype=torch.float32).train()
    return auto_class.from_config(AutoConfig.for_model(**_SHAPES[name]))


def resnet(scale: int = 1, pretrained: bool = True) -> Workload:
    from transformers import AutoModelForImageClassification

    model = _load(AutoModelForImageClassification, "microsoft/resnet-50", pretrained)
    batch = labelled(1000, 32 * scale, 3, 224, 224, name="pixel_values")
    blocks = [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
    return Workload(model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), batch, blocks)


def distilbert(scale: int = 1, pretrained: bool = True) -> Workload:
    from transformers import AutoModelForSequenceClassification

    name, rows = "distilbert/distilbert-base-uncased", 16 * scale
    model = _load(AutoModelForSequenceClassification, name, pretrained)

    def batch(data: Sampler) -> Batch:
        return {"input_ids": data.integers(30_000, rows, 256), "labels": data.integers(2, rows)}

    blocks = list(model.distilbert.transformer.layer)
    return Workload(model, torch.optim.AdamW(model.parameters(), 2e-5), batch, blocks)


def smollm(scale: int = 1, pretrained: bool = True) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = _load(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", pretrained)
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def batch(data: Sampler) -> Batch:
        return dict.fromkeys(("input_ids", "labels"), data.integers(49_000, 2 * scale, 512))

    return Workload(model, torch.optim.AdamW(trained, 1e-4), batch, list(base.model.layers))


def quantized_smollm() -> Workload:
    """LoRA on 4-bit weights, which plain PyTorch cannot run. The products are in float32."""
    from peft import LoraConfig, get_peft_model

    import snugfit
    from benchmarks.frozen import inputs

    path = inputs.quantized(Path("runs/bench-frozen"), inputs.QUALITY)
    base = snugfit.load(path, precision="float32")
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def batch(data: Sampler) -> Batch:
        return dict.fromkeys(("input_ids", "labels"), data.integers(49_000, 2, 256))

    return Workload(model, torch.optim.AdamW(trained, 1e-4), batch)


def bart() -> Workload:
    """Its weights alone, 1.6 GB, are larger than the budget."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained("facebook/bart-large-mnli")
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def batch(data: Sampler) -> Batch:
        tokens = data.integers(50_000, 4, 128, start=4)
        tokens[:, -1] = base.config.eos_token_id
        return {"input_ids": tokens, "labels": data.integers(3, 4)}

    blocks = [*base.model.encoder.layers, *base.model.decoder.layers]
    return Workload(model, torch.optim.AdamW(trained, 1e-4), batch, blocks)


def small() -> Workload:
    """Steps of about 10 ms, for trying a change to the benchmark itself."""
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(9)]
    model = Classifier(*blocks, nn.Linear(256, 10))
    batch = labelled(10, 128, 256)
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-4), batch, blocks)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "R": resnet,
    "D": distilbert,
    "S": smollm,
    "Q": quantized_smollm,
    "B": bart,
    "small": small,
}
