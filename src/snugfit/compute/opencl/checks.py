"""Finds out whether a device computes correctly, whether it shares memory, and its best kernels.

A bad driver can take the process down, so this runs only in the probe's.
"""

import contextlib
import ctypes
import dataclasses
import math
import mmap
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.compute.convolutions import Convolution
from snugfit.compute.opencl.buffers import Route
from snugfit.compute.opencl.device import Device, Program
from snugfit.compute.opencl.driver import DeviceError, Identity, opencl
from snugfit.compute.opencl.profiles import Kernels
from snugfit.compute.opencl.variants import VARIANTS, family_for
from snugfit.compute.products import (
    FLOAT_BYTES,
    Digit,
    Layout,
    Matrix,
    Product,
    Softmax,
    as_matrix,
    matrix_product,
)
from snugfit.system.patching import replaced

_Array = NDArray[np.float32]

_Q8_0 = 8

_TIMED_SIZE = 512
_TIMINGS = 6  # the first ones are in short launches


def tune(identity: Identity) -> Kernels:
    """Builds each variant of the device's family, and times those that work."""
    family = family_for(identity)
    square = [_array(_TIMED_SIZE, _TIMED_SIZE) for _ in range(3)]
    images, weight, output = _array(1, 32, 56, 56), _array(32, 1, 3, 3), _array(1, 32, 56, 56)
    wide = matrix_product(_layout(square[0]), _layout(square[1]), _layout(square[2]))
    depthwise = Convolution((1, 1), (1, 1), (1, 1), groups=32)
    thin = depthwise.forward(_layout(images), _layout(weight), None, _layout(output))

    timings, failure = {}, None
    for name in [name for name, variant in VARIANTS.items() if variant.family == family]:
        try:
            device = Device(identity, Route.COPY, Program(name), Program(name))
            check_results(device)
            timings[device] = _seconds(device, wide), _seconds(device, thin)
        except DeviceError as error:  # its work-groups may be too large for this device
            failure = failure or error
    if failure and not timings:
        raise failure
    for_wide = min(timings, key=lambda device: timings[device][0])
    for_thin = min(timings, key=lambda device: timings[device][1])
    flops_per_second = 2 * math.prod(wide.sizes) / timings[for_wide][0]
    return Kernels(for_wide.compiled(), for_thin.compiled(), flops_per_second)


def find_route(device: Device) -> Route:
    """Leaves the device on the best route that works, and returns it."""
    for route in [Route.IMPORT] * device.offers_import + [Route.HOST_POINTER]:
        with contextlib.suppress(DeviceError, opencl().Error):
            device.route = route
            if _shares_memory(device):
                check_results(device)
                return route
    device.route = Route.COPY
    check_results(device)
    return Route.COPY


def check_results(device: Device) -> None:
    """On small whole numbers, where every order of summing gives the same bits."""
    left, right, result = _array(300, 37).T, _array(300, 45), _array(37, 45)
    _write_protect(right)  # as the budget does to what is also on the drive
    cut = 16  # in the middle of a page, as in a real operator
    images, output = _array(2, 3, 9, 11), _array(2, 5, 9, 11)
    weight = _array(5, 3, 3, 3, skew_bytes=1)
    padded = Convolution((1, 1), (1, 1), (1, 1), groups=1)
    products = [
        matrix_product(_layout(left[:cut]), _layout(right), _layout(result[:cut])),
        padded.forward(_layout(images), _layout(weight), None, _layout(output)),
    ]
    with device.running(products):
        result[cut:] = left[cut:] @ right
        patches = np.lib.stride_tricks.sliding_window_view(
            np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3)
        )
        expected = np.einsum("nchwij,ocij->nohw", patches, weight)
    if not (np.array_equal(result, left @ right) and np.array_equal(output, expected)):
        raise DeviceError("it computes wrong results")
    _check_sums(device)
    _check_decoding(device)
    _check_softmax(device)


def _check_sums(device: Device) -> None:
    """With a bias, added to another, and in several launches."""
    left, right, bias, result = _array(20, 600), _array(600, 24), _array(20, 24), _array(20, 24)
    first = matrix_product(_layout(left), _layout(right), _layout(result), _layout(bias), 2, -3)
    second = dataclasses.replace(first, bias=None, accumulates=True)
    with replaced(device.pace, "max_flops", 1), device.running([first, second]):
        expected = 4 * left @ right - 3 * bias
    if not np.array_equal(result, expected):
        raise DeviceError("it computes wrong sums")


def _check_decoding(device: Device) -> None:
    """Of Q8_0, whose blocks are a 16-bit scale and 32 bytes."""
    left, result, memory = _array(20, 64), _array(20, 24), _array(24 * 2 * 34 // FLOAT_BYTES)
    blocks = memory.view([("scale", np.float16), ("codes", np.int8, 32)])
    blocks["scale"], blocks["codes"] = _array(48) / 4, _array(48, 32) * 30
    weights = (blocks["scale"][:, None].astype(np.float32) * blocks["codes"]).reshape(24, 64)
    right = Matrix(_layout(memory).memory, (Digit(24, 64),), (Digit(64, 1),), encoding=_Q8_0)
    with device.running([Product(as_matrix(_layout(left)), right, as_matrix(_layout(result)))]):
        expected = left @ weights.T
    if not np.array_equal(result, expected):
        raise DeviceError("it decodes quantized weights wrongly")


def _check_softmax(device: Device) -> None:
    """And its gradient, with causal rows."""
    source, gradient, scores, slopes = (_array(84, 21) for _ in range(4))
    identity, totals = _array(21, 21), _array(84, 1)
    identity[...], is_seen = np.eye(21), np.tile(np.tri(21), (4, 1))
    powers = is_seen * np.exp(source.astype(np.float64))
    weights = powers / powers.sum(1, keepdims=True)

    def copy(values: _Array, to: _Array) -> Product:
        return matrix_product(_layout(values), _layout(identity), _layout(to))

    forward = Softmax(as_matrix(_layout(scores)), as_matrix(_layout(totals)), None, 21)
    with device.running([copy(source, scores), forward]):
        expected = weights * (gradient - (weights * gradient).sum(1, keepdims=True))
    is_right = np.allclose(scores, weights, 1e-5, 0)
    backward = dataclasses.replace(forward, slopes=as_matrix(_layout(slopes)))
    with device.running([copy(source, scores), copy(gradient, slopes), backward]):
        is_right &= np.allclose(totals[:, 0], np.log(powers.sum(1)), 1e-5, 1e-6)
    if not (is_right and np.allclose(slopes, expected, 1e-4, 1e-5)):
        raise DeviceError("it computes a wrong softmax")


def _shares_memory(device: Device) -> bool:
    """Whether each side sees the other's writes with no map, which is where a driver would copy."""
    left, right, result = _array(48, 64), _array(64, 45), _array(48, 45)
    product = matrix_product(_layout(left), _layout(right), _layout(result))
    with device.lending([product], device.route) as queued:
        for _ in range(2):
            device.enqueue(product, queued).wait()
            if not np.array_equal(result, left @ right):
                return False
            left += 1
    return True


def _seconds(device: Device, product: Product) -> float:
    def once() -> float:
        started = time.perf_counter()
        device.enqueue(product, queued).wait()
        return time.perf_counter() - started

    seconds = []
    with device.lending([product], Route.COPY) as queued:
        for _ in range(_TIMINGS):
            flops = queued.flops
            seconds.append(once())
            device.pace.learn(queued.flops - flops, seconds[-1])
    return min(seconds)


def _array(*shape: int, skew_bytes: int = 0) -> _Array:
    """On pages of its own, as large tensors are."""
    memory: Any = mmap.mmap(-1, math.prod(shape) * FLOAT_BYTES + skew_bytes, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.float32, offset=skew_bytes).reshape(shape)
    array[...] = np.random.default_rng().integers(-4, 5, shape)
    return array


def _layout(array: _Array) -> Layout:
    return Layout(array.ctypes.data, array.shape, tuple(s // FLOAT_BYTES for s in array.strides))


def _write_protect(array: _Array) -> None:
    address, size_bytes = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    if ctypes.CDLL(None).mprotect(address, size_bytes, mmap.PROT_READ):
        raise DeviceError("the kernel refused to protect a page")
