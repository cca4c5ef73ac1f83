"""Architectures that the planner was not tuned on. Each is trained in full, with AdamW."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.workloads import Batch, Classifier, Sampler, Workload

MakeBatch = Callable[[Sampler], Batch]


def _of(build: Callable[[], nn.Module], make_batch: MakeBatch) -> Callable[[], Workload]:
    def load() -> Workload:
        model = build().train()
        return Workload(model, torch.optim.AdamW(model.parameters(), 2e-5), make_batch)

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


def _images(
    count: int, pixels: int = 224, *, per_pixel: bool = False, name: str = "pixel_values"
) -> MakeBatch:
    """Their width grows."""

    def batch(data: Sampler) -> Batch:
        size = pixels, data.length(pixels)
        labels = data.integers(2, count, *(size if per_pixel else ()))
        return {name: data.normal(count, 3, *size), "labels": labels}

    return batch


def _patches(count: int, pixels: int, **options: bool) -> MakeBatch:
    """A square image cannot gain 1% of patches, so a growing one is a single row of as many."""

    def batch(data: Sampler) -> Batch:
        if not data.growth:
            return _images(count)(data)
        row = data.normal(count, 3, pixels, pixels * data.length((224 // pixels) ** 2))
        return {"pixel_values": row, "labels": data.integers(2, count), **options}

    return batch


def _texts(count: int, length: int, targets: int = 0) -> MakeBatch:
    """With no target tokens, each has a class."""

    def batch(data: Sampler) -> Batch:
        def tokens(length: int) -> torch.Tensor:
            return data.integers(8000, count, data.length(length), start=5)

        labels = tokens(targets) if targets else data.integers(2, count)
        return {"input_ids": tokens(length), "labels": labels}

    return batch


def _spectrograms(data: Sampler) -> Batch:
    """Whisper takes exactly 30 s of sound, so only the transcript grows."""
    labels = data.integers(30, 3, data.length(32), start=5)
    return {"input_features": data.normal(3, 80, 3000), "labels": labels}


def _waveforms(data: Sampler) -> Batch:
    labels = data.integers(30, 2, 32, start=5)
    return {"input_values": data.normal(2, data.length(80_000)), "labels": labels}


def _series(data: Sampler) -> Batch:
    return {"inputs": data.normal(96, data.length(256), 64), "labels": data.integers(2, 96)}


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
        larger = nn.functional.interpolate(inner, skipped.shape[2:], mode="bilinear")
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
    "ViT": _of(
        _pretrained(_IMAGES, "google/vit-base-patch16-224"),
        _patches(6, 16, interpolate_pos_encoding=True),
    ),
    "DINOv2": _of(_pretrained(_IMAGES, "facebook/dinov2-small"), _patches(12, 14)),
    "Swin": _of(_random("SwinForImageClassification"), _images(10)),
    "ConvNeXt": _of(_random("ConvNextForImageClassification"), _images(10)),
    "MobileNetV2": _of(_random("MobileNetV2ForImageClassification"), _images(16)),
    "SegFormer": _of(_random("SegformerForSemanticSegmentation"), _images(4, 512, per_pixel=True)),
    "Whisper": _of(
        _repeatable(
            _pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny", **_NO_CACHE)
        ),
        _spectrograms,
    ),
    "wav2vec2": _of(
        # Its masking of frames would draw from NumPy, which is not seeded.
        _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", apply_spec_augment=False),
        _waveforms,
    ),
    "LSTM": _of(lambda: Classifier(_Recurrent(), nn.Linear(256, 2)), _series),
    "U-Net": _of(
        lambda: Classifier(_UNet(3, 16, 3), nn.Conv2d(16, 2, 1)),
        _images(12, 256, per_pixel=True, name="inputs"),
    ),
}
