import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from snugfit.data import images
from snugfit.data.records import Picture
from snugfit.errors import BudgetError, DataError


def load_image(path, *settings):
    return images.load_image(Picture(path, None), *settings)


def gradient(width, height):
    down = Image.linear_gradient("L")
    return Image.merge("RGB", (down, down.rotate(90), down.rotate(180))).resize((width, height))


def distance(image, other):
    assert image.size == other.size
    return np.abs(np.asarray(image, np.int16) - np.asarray(other, np.int16)).max()


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (8, 8), 128), "png", (128, 128, 128)),
        (Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)), "png", (128, 128, 128)),
        (Image.fromarray(np.full((8, 8), 128 * 257, ">u2")), "tiff", (128, 128, 128)),
        (Image.new("F", (8, 8), 0.2), "tiff", (51, 51, 51)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "webp", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "png", (255, 255, 255)),
        (Image.new("RGB", (8, 8), "red").convert("P"), "gif", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "tiff", (0, 255, 255)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "jpg", (0, 255, 255)),
        (Image.new("1", (8, 8), 1), "bmp", (255, 255, 255)),
    ],
)
@pytest.mark.parametrize("wanted_pixels", [4, 8])
def test_colour_modes(tmp_path, image, suffix, expected, wanted_pixels):
    image.save(tmp_path / f"image.{suffix}")
    assert load_image(tmp_path / f"image.{suffix}", wanted_pixels).getpixel((2, 2)) == expected


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_photo_is_turned_upright_and_shrunk(tmp_path, suffix):
    for orientation in range(1, 9):
        photo, exif = gradient(128, 64), Image.Exif()
        exif[0x0112] = orientation
        photo.save(tmp_path / f"photo.{suffix}", exif=exif)
        photo.info["exif"] = exif.tobytes()
        upright = ImageOps.exif_transpose(photo).reduce(4)
        assert distance(load_image(tmp_path / f"photo.{suffix}", 16), upright) < 24


def test_tiles_leave_no_seams(tmp_path):
    image = gradient(700, 530)
    image.convert("RGBA").save(tmp_path / "image.png")
    assert distance(load_image(tmp_path / "image.png", 100), image.reduce(5)) == 0


def test_an_animation_gives_its_first_frame(tmp_path):
    image = gradient(128, 64)
    more = {"save_all": True, "append_images": [image.rotate(180)]}
    image.save(tmp_path / "moving.webp", lossless=True, **more)
    assert distance(load_image(tmp_path / "moving.webp", 16), image.reduce(4)) == 0


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(write, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    with (
        pytest.raises(DataError, match="limit of 120 megapixels"),
        pytest.warns(Image.DecompressionBombWarning) if side < 13_000 else contextlib.nullcontext(),
    ):
        load_image(write("huge.png", b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT"), 32)


def test_postscript_is_not_run(write):
    with pytest.raises(DataError, match="not an image"):
        load_image(write("a.jpg", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n"), 8)


def test_a_budget_error_names_the_file(tmp_path):
    def no_room(need_bytes):
        raise BudgetError("No room.", 123)

    Image.new("RGB", (500, 375)).save(tmp_path / "small.jpg")
    load_image(tmp_path / "small.jpg", 32, no_room)
    Image.new("RGB", (1500, 1000)).save(tmp_path / "large.bmp")
    with pytest.raises(BudgetError, match=r"large\.bmp takes \d+ MiB\. No room") as caught:
        load_image(tmp_path / "large.bmp", 32, no_room)
    assert caught.value.minimum_bytes == 123


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_damage_gives_an_image_or_a_data_error(write, kind):
    sound, chance = io.BytesIO(), random.Random(0)
    gradient(32, 32).save(sound, kind)
    for _ in range(60):
        data = bytearray(sound.getvalue())
        data[chance.randrange(min(len(data), 200))] = chance.randrange(256)
        with contextlib.suppress(DataError):
            assert load_image(write("image", bytes(data)), 8, refuse).mode == "RGB"


def refuse(need_bytes):
    raise DataError("a damaged header claims a large image")
