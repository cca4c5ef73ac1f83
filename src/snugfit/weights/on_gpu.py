"""Products with encoded weights on a GPU, in torch's own operators. The decoders keep ggml's bits.

Each function for an encoding takes its blocks, one in each row.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snugfit.weights import kernels
from snugfit.weights.kernels import Layout


def multiply(
    inputs: Tensor, parts: Sequence[Tensor], layout: Layout, is_transposed: bool
) -> Tensor:
    weights = decode(parts, layout)
    return inputs @ (weights if is_transposed else weights.T)


def decode(parts: Sequence[Tensor], layout: Layout) -> Tensor:
    """A rare encoding takes a detour through the CPU."""
    native = kernels.available()[0]
    encoding = native.encodings[layout.encoding]
    if layout.scale_block:
        values = _bitsandbytes(layout, *parts)
    elif decoder := _DECODERS.get(encoding.name):
        values = decoder(parts[0].view(-1, encoding.block_bytes))
    else:
        return native.decode([part.cpu() for part in parts], layout).to(parts[0].device)
    if layout.head_rows:
        values = values.view(-1, layout.head_rows // 2, 2, layout.columns).transpose(1, 2)
    return values.reshape(layout.rows, layout.columns)


def block_scales(layout: Layout, table: Tensor, *stored: Tensor) -> Tensor:
    """Of bitsandbytes. Where they are quantized, 256 values and an offset follow the table's 16."""
    scales = stored[-1].view(torch.float32)
    if layout.outer_block:
        scales = _scale(table[16:].index_select(0, stored[0].int()), scales, layout.outer_block)
        scales += table[-1]
    return scales


def _floats(dtype: torch.dtype, blocks: Tensor) -> Tensor:
    return blocks.view(dtype).float()


def _half(blocks: Tensor, at: int) -> Tensor:
    return _floats(torch.float16, blocks[:, at : at + 2])


def _codes(data: Tensor, run_bytes: int, bits: int) -> Tensor:
    """Each run of bytes gives its lowest bits, and then its next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    planes: Tensor = data.unflatten(1, (-1, 1, run_bytes)) >> shifts
    return planes.bitwise_and_(2**bits - 1).flatten(1)


def _centred(codes: Tensor, middle: int) -> Tensor:
    return codes.view(torch.int8).sub_(middle)


def _q8_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def _q4_or_5_0(blocks: Tensor, *, has_fifth: bool) -> Tensor:
    codes = _codes(blocks[:, -16:], 16, 4)
    if has_fifth:
        codes.add_(_codes(blocks[:, 2:6], 1, 1), alpha=16)
    return _half(blocks, 0) * _centred(codes, 8 << has_fifth)


def _q4_or_5_k(blocks: Tensor, *, has_fifth: bool) -> Tensor:
    codes = _codes(blocks[:, -128:], 32, 4)
    if has_fifth:
        codes.add_(_codes(blocks[:, 16:48], 32, 1), alpha=16)
    # Six bits each of eight scales and eight minimums. The last four of both are in two parts.
    first = blocks[:, 4:12].unflatten(1, (2, 4))
    last = _codes(blocks[:, 12:16], 4, 4).view(first.shape).add_(first >> 6, alpha=16)
    factors = torch.cat([first & 63, last], 2) * _floats(torch.float16, blocks[:, :4])[..., None]
    scales, minimums = factors[..., None].unbind(1)
    return (scales * codes.view(-1, 8, 32)).sub_(minimums)


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _codes(blocks[:, :128], 64, 4).add_(_codes(blocks[:, 128:192], 32, 2), alpha=16)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return scales[..., None] * _centred(codes, 32).view(-1, 16, 16)


def _bitsandbytes(layout: Layout, data: Tensor, table: Tensor, *stored: Tensor) -> Tensor:
    codes = torch.stack([data >> 4, data & 15], 1).flatten()
    scales = block_scales(layout, table, *stored)
    return _scale(table.index_select(0, codes.int()), scales, layout.scale_block)


def _scale(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """The last block may be short."""
    whole = len(values) // block
    values[: whole * block].view(whole, block).mul_(scales[:whole, None])
    values[whole * block :].mul_(scales[-1])
    return values


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "F32": functools.partial(_floats, torch.float32),
    "F16": functools.partial(_floats, torch.float16),
    "BF16": functools.partial(_floats, torch.bfloat16),
    "Q8_0": _q8_0,
    "Q4_0": functools.partial(_q4_or_5_0, has_fifth=False),
    "Q5_0": functools.partial(_q4_or_5_0, has_fifth=True),
    "Q4_K": functools.partial(_q4_or_5_k, has_fifth=False),
    "Q5_K": functools.partial(_q4_or_5_k, has_fifth=True),
    "Q6_K": _q6_k,
}
