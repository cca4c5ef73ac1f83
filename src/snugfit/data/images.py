"""Decoding an image file into what a model expects: upright 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from snugfit.errors import DataError


def load_image(path: Path, wanted_pixels: int) -> Image.Image:
    """A photo far larger than `wanted_pixels` on its shorter side is shrunk, to spare memory."""
    try:
        with Image.open(path) as file:
            file.draft("RGB", (wanted_pixels, wanted_pixels))
            ImageOps.exif_transpose(file, in_place=True)
            image = _to_rgb(file)
            return image.reduce(max(min(image.size) // wanted_pixels, 1))
    except UnidentifiedImageError as error:
        raise DataError(
            f"{path} is not an image that Pillow can read. Fix or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read: {error}. Fix or remove it.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white, not scale them
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I;16") else max(float(values.max()), 1)
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
