"""Images with more than 8 bits a channel, which Pillow would clip, or cut to their high bytes."""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snugfit.data.tasks import PixelRange

Box = tuple[int, int, int, int]

_NO_DATA = -9999, -99999, -32768, -(2**31)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def has_deep_colour(image: Any) -> bool:
    """Before it is loaded."""
    return bool(image.tile and _DEEP_COLOUR.fullmatch(_raw_mode(image.tile[0])))


def turn_to_low_bytes(image: Any) -> None:
    """Told the other byte order, Pillow keeps the byte that it would have dropped."""

    def turned(tile: Any) -> Any:
        mode = _raw_mode(tile)
        mode = mode[:-1] + _OTHER_ORDER[mode[-1]]
        return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))

    image.tile = [turned(tile) for tile in image.tile]


class DeepPixels:
    """`low_bytes` is the same image after `turn_to_low_bytes`, if it has colour."""

    def __init__(self, image: Image.Image, low_bytes: Image.Image | None) -> None:
        self._image, self._low_bytes = image, low_bytes

    def extremes(self, boxes: list[Box]) -> PixelRange:
        finite = (values[_is_measured(values)] for values in map(self._values, boxes))
        ends = [float(end) for some in finite if some.size for end in (some.min(), some.max())]
        return min(ends, default=0), max(ends, default=0)

    def own_range(self, extremes: PixelRange) -> PixelRange:
        """For a model that has none: all of 16 bits, or up to 1, or else up to its brightest."""
        image = self._image
        is_open = image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM"))
        return 0, max(extremes[1], 1) if is_open else 65535

    def tile(self, box: Box, pixel_range: PixelRange) -> Image.Image:
        low, high = pixel_range
        with np.errstate(over="ignore"):
            scaled = (self._values(box) - np.float32(low)) * np.float32(255 / (high - low))
        tile = Image.fromarray(np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8))
        if self._image.mode == "RGBA":
            tile.putalpha(self._image.crop(box).getchannel("A"))
        return tile

    def _values(self, box: Box) -> NDArray[np.float32]:
        values = np.asarray(self._image.crop(box), np.float32)
        if self._low_bytes:
            values = (256 * values + np.asarray(self._low_bytes.crop(box)))[..., :3]
        return values


def _is_measured(values: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Maps and sensors mark a gap with NaN, or with one of a few absurd numbers."""
    is_measured: NDArray[np.bool_] = (np.abs(values) < 1e30) & ~np.isin(values, _NO_DATA)
    return is_measured


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
