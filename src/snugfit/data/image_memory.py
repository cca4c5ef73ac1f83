"""Upper bounds on the memory that Pillow's decoders take, from an image's header."""

import ctypes
from typing import Any

from PIL import ExifTags, Image

_SLACK_BYTES = 3 << 19  # tables, read buffers and rounding to pages
_ROW_BYTES_PER_PIXEL = 128  # decoders keep a few rows of their own


def opening_bytes(head: bytes, file_bytes: int) -> int:
    """A WebP, AVIF or HEIC file is read whole to open it, and the decoder copies that."""
    return 2 * file_bytes if head[8:12] == b"WEBP" or head[4:8] == b"ftyp" else 0


def decoder_bytes(image: Image.Image, full_size: tuple[int, int], file_bytes: int) -> int:
    """For an image that is open but not loaded. `full_size` is its size before `draft`."""
    pixels = image.width * image.height
    depth = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    copy_bytes = pixels * depth + 8 * max(image.size)  # and a pointer to each row
    extra_bytes = 0
    if image.format in ("JPEG", "MPO"):
        extra_bytes = _coefficient_bytes(image, full_size)
    elif image.format == "TIFF":
        extra_bytes = _tiff_bytes(image, copy_bytes, file_bytes)
    elif image.format in ("WEBP", "AVIF", "HEIF"):
        # Two canvases in the decoder, and the frame once more as a Python string.
        extra_bytes = 13 * pixels + 2 * file_bytes
    elif image.format == "GIF" or getattr(image, "is_animated", False):
        extra_bytes = 2 * copy_bytes  # what the next frame would be drawn on
    elif image.format in ("BMP", "PPM") and getattr(image, "tile", [[""]])[0][0] != "raw":
        extra_bytes = 3 * copy_bytes  # decoded in Python, into a buffer that is then copied
    rows_bytes = _ROW_BYTES_PER_PIXEL * full_size[0]
    return int((copy_bytes + extra_bytes) * 1.01) + rows_bytes + _SLACK_BYTES


def trim_heap() -> None:
    """glibc keeps freed blocks that lie under a live one, such as the image made from them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _coefficient_bytes(image: Any, full_size: tuple[int, int]) -> int:
    """A progressive JPEG keeps every coefficient until its last scan, at any scale."""
    if not image.info.get("progressive"):
        return 0
    samples = [across * down for _, across, down, _ in image.layer]
    return int(2 * (full_size[0] + 32) * (full_size[1] + 32) * sum(samples) / max(samples))


def _tiff_bytes(image: Any, copy_bytes: int, file_bytes: int) -> int:
    tags, base = image.tag_v2, ExifTags.Base
    turned_bytes = copy_bytes if tags.get(base.Orientation, 1) != 1 else 0
    if not image.use_load_libtiff:
        return turned_bytes
    width, height = tags[base.ImageWidth], tags[base.ImageLength]
    if base.TileWidth in tags:
        strip_pixels = tags[base.TileWidth] * tags[base.TileLength]
    else:
        strip_pixels = width * min(tags.get(base.RowsPerStrip, height), height)
    bits = max(tags.get(base.BitsPerSample, (1,))) * tags.get(base.SamplesPerPixel, 1)
    is_ycbcr = tags.get(base.PhotometricInterpretation) == 6  # goes through an RGBA strip too
    strip_bytes = strip_pixels * (-(-bits // 8) + 4 * is_ycbcr)
    return int(turned_bytes + strip_bytes + file_bytes)  # libtiff maps the file
