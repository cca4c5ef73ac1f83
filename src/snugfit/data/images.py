"""Decoding an image file into what a model expects: upright 8-bit RGB."""

import contextlib
import functools
import importlib.util
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from snugfit.data.deep_pixels import Box, DeepPixels, has_deep_colour, turn_to_low_bytes
from snugfit.data.files import open_file, shown
from snugfit.data.image_memory import decoder_bytes, opening_bytes, trim_heap
from snugfit.data.records import MakeRoom, Picture, no_room_needed
from snugfit.data.tasks import PixelRange
from snugfit.errors import BudgetError, DataError

MAX_PIXELS = 120_000_000
SMALL_BYTES = 4 << 20  # a decode that needs no more asks for no room
_TRIM_BYTES = 16 << 20
_CHECK_PIXELS = 32

# Named, since Pillow would otherwise go by the content, and hand PostScript to Ghostscript.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF"]
_FORMATS += ["AVIF"] if importlib.util.find_spec("PIL.AvifImagePlugin") else []
_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_TILE_PIXELS = 256  # on a side
_TILE_BYTES_PER_PIXEL = 64  # all the copies that converting a tile makes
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


def load_image(
    picture: Picture,
    wanted_pixels: int,
    make_room: MakeRoom = no_room_needed,
    pixel_range: PixelRange | None = None,
) -> Image.Image:
    """A photo far larger than `wanted_pixels` on its shorter side is shrunk, to spare memory.

    Pillow's memory is not the allocator's, so a large decode runs inside `make_room(bytes)`.
    """
    return _decode(picture, wanted_pixels, make_room, pixel_range)[0]


def check_image(picture: Picture, make_room: MakeRoom) -> PixelRange | None:
    """Returns its darkest and brightest values, if it has more than 8 bits."""
    return _decode(picture, _CHECK_PIXELS, make_room, None)[1]


def _decode(
    picture: Picture, wanted_pixels: int, make_room: MakeRoom, pixel_range: PixelRange | None
) -> tuple[Image.Image, PixelRange | None]:
    path, _, data = picture
    with contextlib.ExitStack() as files:

        def opened() -> tuple[Image.Image, int]:
            file = files.enter_context(io.BytesIO(data) if data else open_file(path))
            with _blame(path):
                head, file_bytes = file.read(32), file.seek(0, io.SEEK_END)
            with _room(make_room, opening_bytes(head, file_bytes), path), _blame(path, head):
                image = Image.open(file, formats=_formats(head[8:12] in _HEIF_BRANDS))
            files.callback(image.close)
            return image, file_bytes

        image, file_bytes = opened()
        low_bytes = opened()[0] if has_deep_colour(image) else None
        with _blame(path):
            _check_size(full_size := image.size)
            image.draft("RGB", (wanted_pixels, wanted_pixels))
            factor = max(min(image.size) // wanted_pixels, 1)
            need_bytes = decoder_bytes(image, full_size, file_bytes) * (2 if low_bytes else 1)
            need_bytes += _shrinking_bytes(image, factor)
        with _room(make_room, need_bytes, path), _blame(path), files:  # all is freed in the room
            files.callback(vars(image).pop, "_decoder", None)  # WebP's and AVIF's own canvases
            if low_bytes:
                turn_to_low_bytes(low_bytes)
            image.load()
            small, extremes = _shrink(image, low_bytes, factor, pixel_range)
            turn = _upright(image)
    return small if turn is None else small.transpose(turn), extremes


@functools.cache
def _formats(is_heif: bool) -> list[str]:
    if not is_heif:
        return _FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener(decode_threads=1)
    return ["HEIF", *_FORMATS]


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
def _blame(path: Path, head: bytes = b"") -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        cause = "is not an image, or its header is damaged"
        if head[8:12] in _HEIF_BRANDS:
            cause = "is a HEIC image that is cut short or damaged. Convert it to JPEG, if it opens"
        elif head.startswith((b"II*\0", b"MM\0*")):
            cause = "is a damaged TIFF image, or one with several channels of floats or over four"
        raise DataError(f"{shown(path)} {cause}.") from error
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
    side = 0 if _is_plain(image) and not has_deep_colour(image) else _tile_side(factor)
    tile_bytes = min(side, image.width) * min(side, image.height) * _TILE_BYTES_PER_PIXEL
    columns, rows = _reduced(image.size, factor)
    return tile_bytes + 2 * (4 * rows * columns + 8 * max(rows, columns))  # and turned upright


def _shrink(
    image: Image.Image, low_bytes: Image.Image | None, factor: int, pixel_range: PixelRange | None
) -> tuple[Image.Image, PixelRange | None]:
    if _is_plain(image) and not low_bytes:
        return image.reduce(factor), None
    # A tile at a time, so that no conversion makes a second full-size copy.
    side = _tile_side(factor)
    boxes: list[Box] = [
        (left, top, min(left + side, image.width), min(top + side, image.height))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]
    tiles, extremes = map(image.crop, boxes), None
    if low_bytes or image.mode.startswith(("I", "F")):
        deep = DeepPixels(image, low_bytes)
        if not pixel_range:
            pixel_range = deep.own_range(extremes := deep.extremes(boxes))
        tiles = map(functools.partial(deep.tile, pixel_range=pixel_range), boxes)
    small = Image.new("RGB", _reduced(image.size, factor))
    for box, tile in zip(boxes, tiles, strict=True):
        small.paste(_on_white(tile).reduce(factor), (box[0] // factor, box[1] // factor))
    return small, extremes


def _on_white(tile: Image.Image) -> Image.Image:
    if tile.has_transparency_data:
        page = Image.new("RGBA", tile.size, "white")
        tile = Image.alpha_composite(page, tile.convert("RGBA"))
    return tile.convert("RGB")
