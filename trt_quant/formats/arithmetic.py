"""The reference arithmetic of every format. All of it is computed in FP32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.formats.element import FP8
from trt_quant.formats.format import Format

_E8M0_EXPONENTS = (-127, 127)
_MANTISSA_BITS = {"fp8": 3, "fp4": 1}


def spread(per_block: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """Repeat one value for each block, so that the result broadcasts against a tensor of `shape`."""
    for axis, extent in enumerate(format.block_extents(shape)):
        if extent > 1 and per_block.shape[axis] > 1:
            per_block = per_block.repeat_interleave(extent, axis).narrow(axis, 0, shape[axis])
    return per_block


def block_amax(values: Tensor, format: Format) -> Tensor:
    """Return the largest magnitude in each block, in the shape of the format's scale."""
    extents, counts = format.block_extents(values.shape), format.scale_shape(values.shape)
    missing = [
        count * extent - size for count, extent, size in zip(counts, extents, values.shape, strict=True)
    ]
    if any(missing):
        values = F.pad(values, [side for amount in reversed(missing) for side in (0, amount)])
    blocks = values.reshape([size for pair in zip(counts, extents, strict=True) for size in pair])
    return blocks.abs().amax(dim=tuple(range(1, blocks.dim(), 2))).float()


def to_codes(values: Tensor, scale: Tensor, zero_point: Tensor | None, format: Format) -> Tensor:
    """Quantize with a scale that broadcasts. A zero scale means that everything becomes zero."""
    codes = format.element.round(values.float() / torch.where(scale == 0, 1.0, scale))
    if zero_point is not None:
        codes = codes + zero_point
    return codes.clamp(format.low, format.high)


def microscales(amax: Tensor, global_scale: Tensor | None, format: Format) -> Tensor:
    """Return the FP8 or E8M0 scale of each block from its amax. It does not include the global scale."""
    largest = format.element.high
    if format.scale_type == "fp8":
        ideal = amax / largest
        if global_scale is not None:
            ideal = ideal / torch.where(global_scale == 0, 1.0, global_scale)
        return FP8.round(ideal)
    if format.scale_rounding == "up":
        exponent = _ceil_log2(amax / largest)
    elif format.scale_rounding == "ceil":
        exponent = _ceil_log2(amax) - math.floor(math.log2(largest))
    else:
        exponent = _floor_log2(amax)
        if format.scale_rounding == "even":
            carries_from = 2 - 2.0 ** -(_MANTISSA_BITS[format.element.name] + 1)
            exponent = exponent + (amax >= carries_from * torch.pow(2.0, exponent)).float()
        exponent = exponent - math.floor(math.log2(largest))
    return torch.pow(2.0, exponent.clamp(*_E8M0_EXPONENTS))


def _floor_log2(values: Tensor) -> Tensor:
    # A logarithm can be off by one ulp, which matters beside a power of two, so check the result.
    nearest = torch.log2(values.clamp(min=2.0**-126)).round()
    return nearest - (torch.pow(2.0, nearest) > values).float()


def _ceil_log2(values: Tensor) -> Tensor:
    below = _floor_log2(values)
    return below + (torch.pow(2.0, below) < values).float()


def split_last_dimension(values: Tensor, extent: int) -> Tensor:
    """Reshape ``[..., K]`` to ``[..., blocks, extent]``, padding the last block with zeros."""
    if missing := -values.shape[-1] % extent:
        values = F.pad(values, (0, missing))
    return values.unflatten(-1, (values.shape[-1] // extent, extent))


def join_last_dimension(blocks: Tensor, size: int) -> Tensor:
    joined = blocks.flatten(-2)
    return joined if joined.shape[-1] == size else joined[..., :size]


def fake_quantize(values: Tensor, scale: Tensor | None, zero_point: Tensor | None, format: Format) -> Tensor:
    """Quantize and dequantize an activation.

    `scale` and `zero_point` broadcast against `values`. A microscaled format finds its own block scales,
    and `scale` is its global scale, if it has one.
    """
    if format.is_microscaled:
        blocks = split_last_dimension(values.float(), format.block[-1])
        block_scale = microscales(blocks.abs().amax(-1, keepdim=True), scale, format)
        if scale is not None:
            block_scale = block_scale * scale
        rounded = to_codes(blocks, block_scale, None, format) * block_scale
        return join_last_dimension(rounded, values.shape[-1]).to(values.dtype)
    assert scale is not None
    codes = to_codes(values, scale.float(), zero_point, format)
    if zero_point is not None:
        codes = codes - zero_point
    return (codes * scale.float()).to(values.dtype)


def dequantize(
    codes: Tensor, scale: Tensor, global_scale: Tensor | None, offset: Tensor | None, format: Format
) -> Tensor:
    """Compute ``codes * (scale * global_scale) + offset``, with a scale and an offset for each block."""
    scale = scale.float() if global_scale is None else scale.float() * global_scale
    values = codes.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    Tensor.mul_(*_by_blocks(values, scale, format))
    if offset is not None:
        Tensor.add_(*_by_blocks(values, offset, format))
    return values


def _by_blocks(values: Tensor, per_block: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Return a view of the values, and what broadcasts against it. Whole blocks need no slow `spread`."""
    extents = format.block_extents(values.shape)
    pairs = list(zip(per_block.shape, extents, strict=False))
    if [count * extent for count, extent in pairs] != list(values.shape):
        return values, spread(per_block, format, values.shape)
    blocks = values.view([size for pair in pairs for size in pair])
    return blocks, per_block.reshape([size for count, _ in pairs for size in (count, 1)])
