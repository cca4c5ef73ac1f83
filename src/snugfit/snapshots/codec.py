"""The native codec, through ctypes. Every call releases the GIL."""

import ctypes
import functools
import importlib.util
import mmap
from ctypes import c_bool, c_int64, c_size_t, c_void_p

import numpy as np
import numpy.typing as npt

from snugfit.errors import SnapshotError

Buffer = npt.NDArray[np.uint8]

SPARE_BYTES = 4096

# The bytes of a word and its mantissa bits. Other types are coded as integers.
_FLOATS = {
    **dict.fromkeys(("float64", "complex128"), (8, 52)),
    **dict.fromkeys(("float32", "complex64"), (4, 23)),
    **dict.fromkeys(("float16", "complex32"), (2, 10)),
    "bfloat16": (2, 7),
}


class _Encoding(ctypes.Structure):
    _fields_ = (
        ("chunk", c_void_p),
        ("reference", c_void_p),
        ("bytes", c_int64),
        ("word_bytes", c_int64),
        ("mantissa_bits", c_int64),
        ("scratch", c_void_p),
        ("stored", c_void_p),
        ("stored_bytes", c_int64),
        ("uses_reference", c_int64),
    )


def new_buffer(size_bytes: int) -> Buffer:
    """Resident at once, so that a budget sees it, and given back to the kernel when it is freed."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, size_bytes, flags), np.uint8)


def scratch_bytes(chunk_bytes: int) -> int:
    return 3 * chunk_bytes + SPARE_BYTES


def word_of(dtype: str, item_bytes: int) -> tuple[int, int]:
    return _FLOATS.get(dtype) or (min(item_bytes & -item_bytes, 8), 0)


def encode(
    chunk: Buffer, reference: Buffer | None, word: tuple[int, int], scratch: Buffer, out: Buffer
) -> tuple[Buffer, bool]:
    """Returns the stored form, which is the start of `out`, and whether it needs the reference."""
    assert len(scratch) >= scratch_bytes(len(chunk))
    assert len(out) >= len(chunk) + SPARE_BYTES
    assert len(chunk) % word[0] == 0
    assert reference is None or len(reference) == len(chunk)
    encoding = _Encoding(
        chunk.ctypes.data,
        None if reference is None else reference.ctypes.data,
        len(chunk),
        *word,
        scratch.ctypes.data,
        out.ctypes.data,
    )
    _library().sf_encode(ctypes.byref(encoding))
    return out[: encoding.stored_bytes], bool(encoding.uses_reference)


def decode(stored: Buffer, chunk: Buffer, *, over_reference: bool) -> bool:
    """Fills `chunk`, which may hold the reference. False if `stored` is no chunk of that length."""
    arguments = stored.ctypes.data, len(stored), chunk.ctypes.data, len(chunk), over_reference
    return bool(_library().sf_decode(*arguments))


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("snugfit.snapshots._codec")
    if spec is None or spec.origin is None:
        raise SnapshotError("snugfit's native codec is not built. Install the package with pip.")
    library = ctypes.CDLL(spec.origin)
    library.sf_encode.restype, library.sf_encode.argtypes = None, (c_void_p,)
    library.sf_decode.restype = c_bool
    library.sf_decode.argtypes = (c_void_p, c_size_t, c_void_p, c_size_t, c_bool)
    return library
