"""Decoding an image file into what a model expects: upright 8-bit RGB."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from snugfit.data import webp
from snugfit.data.files import open_file, shown
from snugfit.data.image_memory import decoder_bytes, opening_bytes, scaled_webp_bytes, trim_heap
from snugfit.data.records import MakeRoom, no_room_needed
from snugfit.errors import BudgetError, DataError

MAX_PIXELS = 120_000_000
SMALL_BYTES = 4 << 20  # a decode that needs no more asks for no room
_TRIM_BYTES = 16 << 20

# Named, since Pillow would otherwise go by the content, and hand PostScript to Ghostscript.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF"]
_FORMATS += ["AVIF"] if importlib.util.find_spec("PIL.AvifImagePlugin") else []
_TILE_PIXELS = 256  # on a side
_TILE_BYTES_PER_PIXEL = 32  # all the copies that converting a tile makes
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The limit here is MAX_PIXELS, and damaged EXIF data is no reason to trouble the user.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


def load_image(path: Path, wanted_pixels: int, make_room: MakeRoom = no_room_needed) -> Image.Image:
    """A photo far larger than `wanted_pixels` on its shorter side is shrunk, to spare memory.

    Pillow's memory is not the allocator's, so a large decode runs inside `make_room(bytes)`.
    """
    with open_file(path) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        with _blame(path):
            head = file.read(32)
            header = webp.read_header(head)
            if header:
                _check_size(header.size)
        if header and (factor := min(header.size) // wanted_pixels) > 1 and webp.can_scale(header):
            size = _reduced(header.size, factor)
            with _blame(path):
                need_bytes = scaled_webp_bytes(header, webp.is_opaque_lossy(file), file_bytes, size)
            with _room(make_room, need_bytes, path), _blame(path):
                file.seek(0)
                return _finish(webp.decode_scaled(file.read(file_bytes), size), 1)
        with _room(make_room, opening_bytes(head, file_bytes), path), _blame(path):
            image = Image.open(file, formats=_FORMATS)
        with contextlib.closing(image):
            with _blame(path):
                full_size = image.size
                _check_size(full_size)
                image.draft("RGB", (wanted_pixels, wanted_pixels))
                factor = max(min(image.size) // wanted_pixels, 1)
                need_bytes = decoder_bytes(image, full_size, file_bytes)
                need_bytes += _shrinking_bytes(image, factor)
            with _room(make_room, need_bytes, path), _blame(path):
                return _finish(image, factor)


def _finish(image: Image.Image, factor: int) -> Image.Image:
    try:
        image.load()
        small, turn = _shrink(image, factor), _upright(image)
    finally:  # the memory must be back before the room is
        image.close()
        vars(image).pop("_decoder", None)  # WebP's and AVIF's own canvases
    return small if turn is None else small.transpose(turn)


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextlib.contextmanager
def _room(make_room: MakeRoom, need_bytes: int, path: Path) -> Iterator[None]:
    if need_bytes <= SMALL_BYTES:
        yield
        return
    try:
        with make_room(need_bytes):
            try:
                yield
            finally:
                if need_bytes > _TRIM_BYTES:
                    trim_heap()
    except BudgetError as error:
        raise BudgetError(
            f"Decoding {shown(path)} takes {need_bytes >> 20} MiB. {error} "
            "A smaller copy of the image needs less.",
            error.minimum_bytes,
        ) from error


@contextlib.contextmanager
def _blame(path: Path) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        if path.suffix.lower() in (".heic", ".heif"):
            raise DataError(f"{shown(path)} is a HEIC image. Convert it to JPEG.") from error
        raise DataError(f"{shown(path)} is not an image, or its header is damaged.") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{shown(path)} has more than the limit of {MAX_PIXELS // 10**6} megapixels."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise nearly anything on a damaged file
        raise DataError(f"{shown(path)} cannot be read: {str(error).rstrip('.')}.") from error


def _upright(image: Image.Image) -> Image.Transpose | None:
    """After `load`: a PNG's EXIF data may follow its pixels, and Pillow turns a TIFF itself."""
    if image.format == "TIFF":
        return None
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are sound, whatever is wrong with the EXIF data
        return None


def _tile_side(factor: int) -> int:
    return max(_TILE_PIXELS // factor, 1) * factor


def _reduced(size: tuple[int, int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)


def _is_plain(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def _shrinking_bytes(image: Image.Image, factor: int) -> int:
    side = 0 if _is_plain(image) else _tile_side(factor)
    tile_bytes = min(side, image.width) * min(side, image.height) * _TILE_BYTES_PER_PIXEL
    columns, rows = _reduced(image.size, factor)
    return tile_bytes + 2 * (4 * rows * columns + 8 * max(rows, columns))  # and turned upright


def _shrink(image: Image.Image, factor: int) -> Image.Image:
    if _is_plain(image):
        return image.reduce(factor)
    # A tile at a time, so that no conversion makes a second full-size copy.
    side = _tile_side(factor)
    boxes = [
        (left, top, min(left + side, image.width), min(top + side, image.height))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]
    white = 65535.0
    if image.mode in ("I", "F") and not (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = max(1.0, *(float(_values(image.crop(box)).max()) for box in boxes))
    small = Image.new("RGB", _reduced(image.size, factor))
    for box in boxes:
        tile = _to_rgb(image.crop(box), white).reduce(factor)
        small.paste(tile, (box[0] // factor, box[1] // factor))
    return small


def _values(tile: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(tile, dtype=np.float32), posinf=0, neginf=0)


def _to_rgb(tile: Image.Image, white: float) -> Image.Image:
    if tile.mode.startswith(("I", "F")):  # Pillow would clip these to white, not scale them
        grey = (_values(tile) * (255 / white)).clip(0, 255).round()
        tile = Image.fromarray(grey.astype(np.uint8))
    if tile.has_transparency_data:
        page = Image.new("RGBA", tile.size, "white")
        tile = Image.alpha_composite(page, tile.convert("RGBA"))
    return tile.convert("RGB")
