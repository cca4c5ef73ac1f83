"""A convolution and its gradients, as products. Each group is a batch."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.compute.products import Axis, Digit, Layout, Matrix, Product, Window


class _Sweep(NamedTuple):
    """Along one side of an image, a tap reads at `origin + position * step + tap * dilation`."""

    positions: int
    step: int = 1
    taps: int = 1
    dilation: int = 1
    origin: int = 0

    def stays_within(self, size: int) -> bool:
        ends = self.origin, self.origin + (self.taps - 1) * self.dilation
        return min(ends) >= 0 and max(ends) + (self.positions - 1) * self.step < size


class _Phase(NamedTuple):
    """Along one side: the inputs with one remainder by the stride, and the taps that reach them."""

    inputs: _Sweep
    outputs: _Sweep
    taps: _Sweep


@dataclass(frozen=True)
class Convolution:
    """In two dimensions. Any layout below may be a gradient's, in that tensor's place."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def forward(
        self, images: Layout, weight: Layout, bias: Layout | None, output: Layout
    ) -> Product:
        interleaved = _is_interleaved(images)
        result = self._pixels(output)
        added = None
        if bias:
            [stride], channels = bias.strides, output.shape[1] // self.groups
            everywhere = tuple(Digit(digit.base, 0) for digit in result.rows)
            added = Matrix(bias.memory, everywhere, (Digit(channels, stride),), channels * stride)
        patches = self._patches(images, self._sweeps(weight, output), interleaved)
        return Product(patches, self._filters(weight, interleaved), result, self.groups, added)

    def weight_gradient(self, images: Layout, weight: Layout, output: Layout) -> Product:
        interleaved = _is_interleaved(images)
        patches = self._patches(images, self._sweeps(weight, output), interleaved)
        filters = self._filters(weight, interleaved)
        return Product(self._pixels(output).transposed, patches.transposed, filters, self.groups)

    def input_gradient(self, images: Layout, weight: Layout, output: Layout) -> list[Product]:
        """One product for each phase of the stride, so that none multiplies by a gap."""
        interleaved = _is_interleaved(output)
        outputs, inputs, *kernel = weight.shape
        by_output, by_input, *by_tap = weight.strides
        flipped = Layout(weight.address, (inputs, outputs, *kernel), (by_input, by_output, *by_tap))
        sides = map(_phases, images.shape[2:], kernel, self.stride, self.padding, self.dilation)
        products = []
        for down, across in itertools.product(*sides):
            patches = self._patches(output, (down.outputs, across.outputs), interleaved)
            filters = self._patches(flipped, (down.taps, across.taps), interleaved)
            result = self._patches(images, (down.inputs, across.inputs))
            products.append(Product(patches, replace(filters, window=None), result, self.groups))
        return products

    def _sweeps(self, weight: Layout, output: Layout) -> tuple[_Sweep, ...]:
        origins = [-padding for padding in self.padding]
        sides = output.shape[2:], self.stride, weight.shape[2:], self.dilation, origins
        return tuple(map(_Sweep, *sides))

    def _pixels(self, images: Layout) -> Matrix:
        return self._patches(images, tuple(map(_Sweep, images.shape[2:])))

    def _patches(
        self, images: Layout, sweeps: tuple[_Sweep, ...], interleaved: bool = False
    ) -> Matrix:
        """A row for each position in each image, and a column for each tap in each channel."""
        (count, channels, height, width), (down, across) = images.shape, sweeps
        by_image, by_channel, by_y, by_x = images.strides
        channels //= self.groups
        rows = (
            Digit(count, by_image),
            Digit(down.positions, down.step * by_y, dy=down.step),
            Digit(across.positions, across.step * by_x, dx=across.step),
        )
        taps = (
            Digit(down.taps, down.dilation * by_y, dy=down.dilation),
            Digit(across.taps, across.dilation * by_x, dx=across.dilation),
        )
        is_padded = not (down.stays_within(height) and across.stays_within(width))
        return Matrix(
            images.memory,
            rows,
            _features(Digit(channels, by_channel), taps, interleaved),
            batch_stride=channels * by_channel,
            offset=down.origin * by_y + across.origin * by_x,
            window=Window(down.origin, across.origin, height, width) if is_padded else None,
        )

    def _filters(self, weight: Layout, interleaved: bool) -> Matrix:
        outputs, inputs, *taps = map(Digit, weight.shape, weight.strides)
        rows = Digit(outputs.base // self.groups, outputs.stride)
        columns = _features(inputs, tuple(taps), interleaved)
        return Matrix(weight.memory, (rows,), columns, rows.base * rows.stride)


def _is_interleaved(images: Layout) -> bool:
    return images.strides[1] == 1


def _features(channels: Digit, taps: Axis, interleaved: bool) -> Axis:
    return (*taps, channels) if interleaved else (channels, *taps)


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> list[_Phase]:
    common = math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, size)):
        positions = len(range(first, size, stride))
        reaching = [tap for tap in range(taps) if (first + padding - tap * dilation) % stride == 0]
        tap = reaching[0] if reaching else 0
        origin = (first + padding - tap * dilation) // stride
        phases.append(
            _Phase(
                inputs=_Sweep(positions, stride, origin=first),
                outputs=_Sweep(positions, 1, len(reaching), -dilation // common, origin),
                taps=_Sweep(1, 1, len(reaching), stride // common, tap),
            )
        )
    return phases
