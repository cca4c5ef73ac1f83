"""Architectures that the planner was not tuned on. Each is trained in full, with AdamW."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.workloads import Classifier, Workload

Batch = dict[str, torch.Tensor]


def _of(build: Callable[[], nn.Module], make_batch: Callable[[], Batch]) -> Callable[[], Workload]:
    def load() -> Workload:
        model = build().train()
        return Workload(model, torch.optim.AdamW(model.parameters(), 2e-5), make_batch(), [])

    return load


def _pretrained(kind: str, name: str, **settings: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **settings)

    return build


def _random(kind: str, **settings: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        model_class = getattr(transformers, kind)
        return model_class(model_class.config_class(**settings))

    return build


def _repeatable(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """Threads add up the gradient of `weight[indexes]` in an order that varies from run to run."""

    def build_repeatable() -> nn.Module:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        return build()

    return build_repeatable


def _images(count: int, pixels: int = 224, *, per_pixel: bool = False) -> Callable[[], Batch]:
    return lambda: {
        "pixel_values": torch.randn(count, 3, pixels, pixels),
        "labels": torch.randint(2, (count, pixels, pixels) if per_pixel else (count,)),
    }


def _texts(count: int, length: int, targets: int = 0) -> Callable[[], Batch]:
    """With no target tokens, each has a class."""
    return lambda: {
        "input_ids": torch.randint(5, 8000, (count, length)),
        "labels": torch.randint(5, 8000, (count, targets)) if targets else torch.arange(count) % 2,
    }


def _speech(name: str, *shape: int) -> Callable[[], Batch]:
    return lambda: {name: torch.randn(shape), "labels": torch.randint(5, 30, (shape[0], 32))}


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.LSTM(64, 256, num_layers=3, dropout=0.1, batch_first=True)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(inputs)[0].mean(1)


class _UNet(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.before, self.after = self._block(inputs, width), self._block(3 * width, width)
        self.inner = _UNet(width, 2 * width, depth - 1) if depth else self._block(width, 2 * width)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        skipped = self.before(images)
        inner = self.inner(nn.functional.max_pool2d(skipped, 2))
        larger = nn.functional.interpolate(inner, scale_factor=2, mode="bilinear")
        return self.after(torch.cat([skipped, larger], 1))

    @staticmethod
    def _block(inputs: int, width: int) -> nn.Module:
        def layers(inputs: int) -> tuple[nn.Module, ...]:
            return nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()

        return nn.Sequential(*layers(inputs), *layers(width))


_IMAGES, _TEXTS = "AutoModelForImageClassification", "AutoModelForSequenceClassification"
_NO_CACHE = {"use_cache": False}
_MIXTURE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6}
_MIXTURE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8000}

ARCHITECTURES = {
    "MPNet": _of(_pretrained(_TEXTS, "sentence-transformers/all-mpnet-base-v2"), _texts(8, 128)),
    "GPT-2": _of(
        _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", **_NO_CACHE),
        _texts(4, 192, 192),
    ),
    "T5": _of(
        _pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small", **_NO_CACHE), _texts(8, 128, 64)
    ),
    "Mixtral": _of(_random("MixtralForCausalLM", **_MIXTURE, **_NO_CACHE), _texts(8, 256, 256)),
    "ViT": _of(_pretrained(_IMAGES, "google/vit-base-patch16-224"), _images(6)),
    "DINOv2": _of(_pretrained(_IMAGES, "facebook/dinov2-small"), _images(12)),
    "Swin": _of(_random("SwinForImageClassification"), _images(10)),
    "ConvNeXt": _of(_random("ConvNextForImageClassification"), _images(10)),
    "MobileNetV2": _of(_random("MobileNetV2ForImageClassification"), _images(16)),
    "SegFormer": _of(_random("SegformerForSemanticSegmentation"), _images(4, 512, per_pixel=True)),
    "Whisper": _of(
        _repeatable(
            _pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny", **_NO_CACHE)
        ),
        _speech("input_features", 3, 80, 3000),
    ),
    "wav2vec2": _of(
        # Its masking of frames would draw from NumPy, which is not seeded.
        _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", apply_spec_augment=False),
        _speech("input_values", 2, 80_000),
    ),
    "LSTM": _of(
        lambda: Classifier(_Recurrent(), nn.Linear(256, 2)),
        lambda: {"inputs": torch.randn(96, 256, 64), "labels": torch.randint(2, (96,))},
    ),
    "U-Net": _of(
        lambda: Classifier(_UNet(3, 16, 3), nn.Conv2d(16, 2, 1)),
        lambda: {
            "inputs": torch.randn(12, 3, 256, 256),
            "labels": torch.randint(2, (12, 256, 256)),
        },
    ),
}
