"""A Hugging Face image classifier, with the preprocessing that goes with it."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from PIL import Image
from safetensors import SafetensorError
from transformers.models.auto.image_processing_auto import get_image_processor_config

from snugfit.data.images import load_image
from snugfit.errors import DataError, StorageError
from snugfit.system import durable


@dataclass(frozen=True)
class ImageModel:
    network: Any
    processor: Any
    shape: torch.Size  # of one prepared image
    fresh_keys: frozenset[str]  # weights that were drawn at random, such as a new head

    def prepare(self, paths: Sequence[Path]) -> torch.Tensor:
        """One batch. Images are decoded one at a time, so only the tensor is large."""
        pixels = torch.empty(len(paths), *self.shape)
        for index, path in enumerate(paths):
            image = load_image(path, wanted_pixels=2 * max(self.shape))
            pixels[index] = _pixels(self.processor, image, self.shape[0])
        return pixels

    def pretrained_weights(self) -> dict[str, torch.Tensor]:
        return {k: v for k, v in self.network.state_dict().items() if k not in self.fresh_keys}

    def digest_settings(self) -> bytes:
        """Of its configuration and preprocessing, wherever it was loaded from."""
        config = self.network.config.to_dict()
        config = {k: v for k, v in config.items() if k[0] != "_" and k != "transformers_version"}
        text = json.dumps([config, self.processor.to_dict()], sort_keys=True, default=str)
        return xxhash.xxh3_64_digest(text.encode())

    def save(self, folder: Path) -> None:
        """A model that is already there is kept as `<folder>.previous`."""
        partial, previous = (folder.with_suffix(suffix) for suffix in (".partial", ".previous"))
        try:
            shutil.rmtree(partial, ignore_errors=True)
            self.network.save_pretrained(partial)
            self.processor.save_pretrained(partial)
            for path in (*partial.iterdir(), partial):
                durable.sync(path)
            if folder.exists():
                shutil.rmtree(previous, ignore_errors=True)
                folder.rename(previous)
            partial.rename(folder)
            durable.sync(folder.parent)
        except (OSError, SafetensorError) as error:
            raise StorageError(f"The model cannot be saved in {folder}: {error}.") from error


def load_image_model(name: str, classes: Sequence[str], image_pixels: int | None) -> ImageModel:
    """Loads a model by its name on the hub or its folder, with a head for these classes."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise DataError(f"The model folder {name} does not exist.")
    try:
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name,
            id2label=dict(enumerate(classes)),
            label2id={label: index for index, label in enumerate(classes)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
        processor = _load_processor(name, network.config)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DataError(f"{name} cannot be loaded as an image classifier: {reason}") from error
    if image_pixels:
        _resize(processor, image_pixels)

    channels = getattr(network.config, "num_channels", 3)
    wide, tall = (
        _pixels(processor, Image.new("RGB", size), channels) for size in ((96, 64), (64, 96))
    )
    if wide.shape != tall.shape:
        raise DataError(f"{name} keeps each image's proportions, so its images cannot be batched.")
    try:
        with torch.no_grad():
            network.eval()(pixel_values=wide[None])
    except (RuntimeError, ValueError) as error:
        size = " x ".join(map(str, wide.shape[1:]))
        raise DataError(f"{name} does not take images of {size} pixels: {error}") from error
    fresh_keys = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    return ImageModel(network, processor, wide.shape, frozenset(fresh_keys))


def _load_processor(name: str, config: Any) -> Any:
    if get_image_processor_config(name):
        return transformers.AutoImageProcessor.from_pretrained(name)
    pixels = getattr(config, "image_size", 224)
    height, width = (pixels, pixels) if isinstance(pixels, int) else pixels
    middle = [0.5] * getattr(config, "num_channels", 3)
    return transformers.ViTImageProcessor(
        size={"height": height, "width": width}, image_mean=middle, image_std=middle
    )


def _resize(processor: Any, pixels: int) -> None:
    """Changes the processor itself, so the saved model is used at the size it was trained at."""
    for name in ("size", "crop_size"):
        if size := getattr(processor, name, None):
            sides = {side: pixels for side, value in dict(size).items() if value}
            setattr(processor, name, type(size)(**sides))


def _pixels(processor: Any, image: Image.Image, channels: int) -> torch.Tensor:
    image = image.convert("L") if channels == 1 else image
    pixels: torch.Tensor = processor(images=image, return_tensors="pt")["pixel_values"][0]
    return pixels
