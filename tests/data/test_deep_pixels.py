"""Images with more than 8 bits share one scale."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from snugfit.data.images import load_image
from snugfit.data.records import Picture
from snugfit.errors import DataError


def save(path, values):
    """Pillow cannot write 16-bit colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 2:
        return Image.fromarray(values).save(path)
    height, width, _ = values.shape
    if path.suffix == ".tif":
        tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 279: values.nbytes}
        entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
        head = b"II*\0" + struct.pack("<I", 8 + values.nbytes) + values.astype("<u2").tobytes()
        return path.write_bytes(head + struct.pack("<H", len(tags)) + entries + bytes(4))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    ("suffix", "dtype", "shape", "low", "high"),
    [
        ("png", np.uint16, (8, 8), 0, 1023),
        ("tif", np.uint16, (8, 8), 29_000, 31_000),
        ("tif", np.int32, (8, 8), -1000, 3000),
        ("tif", np.float32, (8, 8), -0.5, 0.25),
        ("png", np.uint16, (8, 8, 3), 0, 4095),
        ("tif", np.uint16, (8, 8, 3), 0, 1023),
    ],
)
def test_one_scale_for_all(tmp_path, read, suffix, dtype, shape, low, high):
    values, ramp = {}, np.linspace(0, 0.5, np.prod(shape)).reshape(shape)
    for split, excess in (("train", 0), ("val", 0), ("test", 0.2)):
        for name, start in (("dark", 0), ("bright", 0.5 + excess)):
            path = tmp_path / split / name / f"1.{suffix}"
            values[path] = (low + (start + ramp) * (high - low)).astype(dtype)
            save(path, values[path])
    data = read(tmp_path)
    assert data.pixel_range == (low, high)
    for picture in (*data.train, *data.test):
        expected = ((values[picture.path].astype(float) - low) * 255 / (high - low)).clip(0, 255)
        found = np.asarray(load_image(picture, 8, pixel_range=data.pixel_range))
        assert np.abs(found - expected.reshape(8, 8, -1)).max() <= 0.501


def test_a_value_far_from_the_rest_is_named(tmp_path, read):
    values = np.linspace(10, 20, 64, dtype=np.float32).reshape(8, 8)
    for number, odd in enumerate([-9999, np.inf, np.nan, -3e38, -9000]):
        values[0, 0] = odd
        for split in ("train", "val", "test"):
            save(tmp_path / split / "ab"[number % 2] / f"{number}.tif", values + number)
    notes = " ".join(read(tmp_path).notes)
    assert f"from -8996 to 24, as in {tmp_path}/train/a/4.tif" in notes
    assert read(tmp_path, pixel_range=(10, 24)).pixel_range == (10, 24)


def test_heic_is_read_whatever_its_name(tmp_path):
    photo, exif = Image.new("RGB", (128, 64), (200, 30, 30)), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(photo).save(path := tmp_path / "photo.jpg", exif=exif.tobytes())
    image = load_image(Picture(path, None), 64)
    assert image.size == (64, 128)
    assert image.getpixel((9, 9)) == pytest.approx((200, 30, 30), abs=6)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(DataError, match="is a HEIC image that is cut short"):
        load_image(Picture(path, None), 64)
