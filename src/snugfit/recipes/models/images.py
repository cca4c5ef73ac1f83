"""An image classifier, with the preprocessing and the augmentation that go with it."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from transformers.models.auto.image_processing_auto import get_image_processor_config

from snugfit.data.images import load_image
from snugfit.data.records import Dataset, Examples, MakeRoom
from snugfit.data.tasks import Task
from snugfit.errors import BudgetError, DataError
from snugfit.recipes.job import Augmentation, Source
from snugfit.recipes.models.base import Batch, Indexes, Items, has_batch_norm
from snugfit.recipes.models.classifier import Classifier, load_classifier
from snugfit.recipes.models.failures import explaining

_MIN_CROP_AREA, _MAX_CROP_STRETCH = 0.6, 4 / 3


class ImageClassifier(Classifier):
    task = Task.IMAGES
    batch_size, forward_batch_size = 16, 4

    def __init__(
        self,
        source: Source,
        dataset: Dataset | None,
        make_room: MakeRoom,
        image_pixels: int | None = None,
        augmentation: Augmentation = Augmentation.NONE,
    ) -> None:
        with explaining(source, "an image classifier"):
            kind = transformers.AutoModelForImageClassification
            network, fresh_keys = load_classifier(kind, source, dataset)
            super().__init__(network, _load_processor(source, network.config), fresh_keys, dataset)
        self.pixel_range = dataset.pixel_range if dataset else None
        self.augmentation, self.make_room = augmentation, make_room
        if image_pixels:
            _resize(self.processor, image_pixels)
        self.shape = self._try_out(source.name)  # of one prepared image

    def index(self, examples: Examples) -> Items:
        ones = np.ones(len(examples), np.uint32)
        return _Pictures(examples=examples, tokens=np.zeros_like(ones), targets=ones, model=self)

    @property
    def learning_rate(self) -> float:
        """Networks with batch norm fine-tune best at about ten times the rate of transformers."""
        return 1e-3 if has_batch_norm(self.network) else 1e-4

    @property
    def settings(self) -> dict[str, Any]:
        size = " x ".join(map(str, self.shape[1:]))
        settings = {"--image-size": size, "--augment": self.augmentation.value}
        scale = self.pixel_range
        return settings | ({"--pixel-range": f"{scale[0]:.9g},{scale[1]:.9g}"} if scale else {})

    @property
    def usage(self) -> dict[str, Any]:
        return {"pixel_range": self.pixel_range}

    def pixels(self, image: Image.Image) -> torch.Tensor:
        image = image.convert("L") if _channels(self.network.config) == 1 else image
        pixels: torch.Tensor = self.processor(images=image, return_tensors="pt")["pixel_values"][0]
        return pixels

    def _try_out(self, name: str) -> torch.Size:
        wide, tall = (self.pixels(Image.new("RGB", size)) for size in ((96, 64), (64, 96)))
        if wide.shape != tall.shape:
            raise DataError(f"{name} keeps each image's proportions, so images cannot be batched.")
        try:
            with torch.no_grad():
                self.network.eval()(pixel_values=wide[None])
        except BudgetError:
            raise
        except (RuntimeError, ValueError) as error:
            size = " x ".join(map(str, wide.shape[1:]))
            raise DataError(f"{name} does not take images of {size} pixels: {error}") from error
        return wide.shape

    def _describe_processor(self) -> Any:
        return self.processor.to_dict()


@dataclass(kw_only=True)
class _Pictures(Items):
    model: ImageClassifier

    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        """Images are decoded one at a time, so only the tensor is large."""
        model, pictures = self.model, [self.examples[index] for index in indexes]
        pixels = torch.empty(len(indexes), *model.shape)
        for row, (index, picture) in enumerate(zip(indexes, pictures, strict=True)):
            wanted = 2 * max(model.shape), model.make_room, model.pixel_range
            image = _no_sliver(load_image(picture, *wanted))
            if variation:
                image = augment(image, model.augmentation, random.Random(f"{variation}/{index}"))
            pixels[row] = model.pixels(image)
        return Batch({"pixel_values": pixels}, model.objective.targets([p.label for p in pictures]))

    def frame(self, indexes: Indexes) -> Batch:
        labels = self.model.objective.targets([self.examples[index].label for index in indexes])
        return Batch({"pixel_values": torch.zeros(()).expand(1, *self.model.shape)}, labels)


def augment(image: Image.Image, kind: Augmentation, chance: random.Random) -> Image.Image:
    if kind is Augmentation.NONE:
        return image
    area = chance.uniform(_MIN_CROP_AREA, 1)
    stretch = _MAX_CROP_STRETCH ** chance.uniform(-1, 1)
    width = min(math.ceil(image.width * math.sqrt(area * stretch)), image.width)
    height = min(math.ceil(image.height * math.sqrt(area / stretch)), image.height)
    left, top = chance.randint(0, image.width - width), chance.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if kind is Augmentation.FLIP and chance.random() < 0.5 else image


def _no_sliver(image: Image.Image) -> Image.Image:
    """A processor scales the shorter side up, which would make a thin strip enormous.

    It also takes a side of up to three pixels for the channels.
    """
    longest = 8 * max(min(image.size), 4)
    size = tuple(min(max(side, 4), longest) for side in image.size)
    return image if size == image.size else image.resize((size[0], size[1]))


def _channels(config: Any) -> int:
    return getattr(config, "num_channels", 3)


def _load_processor(source: Source, config: Any) -> Any:
    if get_image_processor_config(source.name) or config.model_type == "timm_wrapper":
        return transformers.AutoImageProcessor.from_pretrained(
            source.name, trust_remote_code=source.trust_remote_code
        )
    pixels = getattr(config, "image_size", 224)
    height, width = (pixels, pixels) if isinstance(pixels, int) else pixels
    middle = [0.5] * _channels(config)
    return transformers.ViTImageProcessor(
        size={"height": height, "width": width}, image_mean=middle, image_std=middle
    )


def _resize(processor: Any, pixels: int) -> None:
    """Changes the processor itself, so the saved model is used at the size it was trained at."""
    for name in ("size", "crop_size"):
        if size := getattr(processor, name, None):
            sides = {side: pixels for side, value in dict(size).items() if value}
            setattr(processor, name, type(size)(**sides))
