"""Decoding a WebP image straight to a smaller size.

Pillow holds four full-size copies of a WebP image. The libwebp that it links can scale while it
decodes, so this calls that. The structures are those of `webp/decode.h`.
"""

import ctypes
import functools
import io
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p
from typing import BinaryIO, NamedTuple

from PIL import Image

_ABI_VERSION = 0x0200  # a library with another major version refuses it
_MODE_RGBA = 1
_MAX_CHUNKS = 64  # a still image has about six


class Header(NamedTuple):
    size: tuple[int, int]
    is_animation: bool


class _Features(ctypes.Structure):
    _fields_ = (("facts", c_int * 5), ("padding", c_int * 5))


class _Pixels(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("stride", c_int), ("size", c_size_t))


class _Planes(ctypes.Structure):
    _fields_ = (("addresses", c_void_p * 4), ("strides", c_int * 4), ("sizes", c_size_t * 4))


class _Storage(ctypes.Union):
    _fields_ = (("pixels", _Pixels), ("planes", _Planes))


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("mode", "width", "height", "is_external_memory")),
        ("storage", _Storage),
        ("padding", c_int * 4),
        ("private_memory", c_void_p),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        ("filtering_and_cropping", c_int * 7),
        *((name, c_int) for name in ("use_scaling", "scaled_width", "scaled_height")),
        ("threads_dithering_and_padding", c_int * 9),
    )


class _Config(ctypes.Structure):
    _fields_ = (("input", _Features), ("output", _Output), ("options", _Options))


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        from PIL import _webp

        library = ctypes.CDLL(_webp.__file__)
        is_known = library.WebPInitDecoderConfigInternal(ctypes.byref(_Config()), _ABI_VERSION)
        library.WebPDecode.argtypes = (ctypes.c_char_p, c_size_t, ctypes.POINTER(_Config))
    except (ImportError, OSError, AttributeError):  # linked statically, and not exported
        return None
    return library if is_known else None


def read_header(head: bytes) -> Header | None:
    """From the first 30 bytes of a file, if it is WebP."""

    def bits(start_byte: int, start_bit: int, count: int) -> int:
        return int.from_bytes(head[start_byte:], "little") >> start_bit & (1 << count) - 1

    if head[8:16] == b"WEBPVP8 ":
        return Header((bits(26, 0, 14), bits(28, 0, 14)), False)
    if head[8:16] == b"WEBPVP8L":
        return Header((bits(21, 0, 14) + 1, bits(21, 14, 14) + 1), False)
    if head[8:16] == b"WEBPVP8X":
        return Header((bits(24, 0, 24) + 1, bits(27, 0, 24) + 1), bool(bits(20, 1, 1)))
    return None


def can_scale(header: Header) -> bool:
    return not header.is_animation and _library() is not None


def decode_scaled(data: bytes, size: tuple[int, int]) -> Image.Image:
    library, config = _library(), _Config()
    assert library
    library.WebPInitDecoderConfigInternal(ctypes.byref(config), _ABI_VERSION)
    width, height = size
    pixels = (ctypes.c_char * (4 * width * height))()
    config.options.use_scaling = 1
    config.options.scaled_width, config.options.scaled_height = size
    config.output.mode, config.output.is_external_memory = _MODE_RGBA, 1
    config.output.storage.pixels = _Pixels(ctypes.addressof(pixels), 4 * width, len(pixels))
    if status := library.WebPDecode(data, len(data), config):
        raise OSError(f"the WebP data is damaged (libwebp's status is {status})")
    image = Image.frombytes("RGBA", size, bytes(pixels))
    file = io.BytesIO(data)
    for name, size_bytes in _chunks(file):
        if name == b"EXIF":
            image.info["exif"] = file.read(size_bytes)
    return image


def is_opaque_lossy(file: BinaryIO) -> bool:
    names = (name for name, _ in _chunks(file) if name in (b"ALPH", b"VP8 ", b"VP8L"))
    return next(names, None) == b"VP8 "


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each one's name and size, with the file at its content."""
    at = 12
    for _ in range(_MAX_CHUNKS):
        file.seek(at)
        if len(start := file.read(8)) < 8:
            return
        size_bytes = int.from_bytes(start[4:], "little")
        yield start[:4], size_bytes
        at += 8 + size_bytes + size_bytes % 2
