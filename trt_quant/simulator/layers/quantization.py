"""Quantize, Dequantize and DynamicQuantize."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.simulator.elements import RANGES, float32_copy, nudge, round_to
from trt_quant.simulator.layers.registry import along, choose, layer, require

_FLOATS = ("float32", "float16", "bfloat16")


@layer("quantize")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    to_type: str,
    axis: int = -1,
    block_shape: Sequence[int] = (),
    tie_bias: int,
) -> Tensor:
    require(to_type, RANGES, "type")
    _refuse_offset(zero_point)
    return round_to(nudge(_apply_scale(torch.Tensor.div_, x, scale, axis, block_shape), tie_bias), to_type)


@layer("dequantize")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    to_type: str,
    axis: int = -1,
    block_shape: Sequence[int] = (),
) -> Tensor:
    require(to_type, _FLOATS, "type")
    _refuse_offset(zero_point)
    return round_to(_apply_scale(torch.Tensor.mul_, x, scale, axis, block_shape), to_type)


@layer("dynamic_quantize")
def dynamic_quantize(
    x: Tensor,
    global_scale: Tensor | None = None,
    *,
    to_type: str,
    scale_type: str,
    axis: int = -1,
    block_size: int = -1,
    block_shape: Sequence[int] = (),
    tie_bias: int,
) -> tuple[Tensor, Tensor]:
    """Return the data and one scale a block, the latter in units of the global scale."""
    _, largest = choose(RANGES, to_type, "type")
    require(scale_type, ("fp8", "e8m0", *_FLOATS), "scale type")
    if not block_shape:
        block_shape = [1] * x.ndim
        block_shape[axis] = block_size
    blocks = _whole_blocks(x, block_shape)
    grouped = _group(x.float(), blocks)
    unit = torch.ones(()) if global_scale is None else global_scale.float().reshape(())
    amax = grouped.abs().amax(tuple(range(1, grouped.ndim, 2)), keepdim=True)
    scales = round_to(nudge(_divide_or_zero(amax, largest * unit), tie_bias), scale_type)
    quotient = _ungroup(_divide_or_zero(grouped, scales.float() * unit), x.shape)
    return round_to(nudge(quotient, tie_bias), to_type), scales.reshape(grouped.shape[::2])


def _divide_or_zero(values: Tensor, scale: Tensor) -> Tensor:
    """A block of zeros, or one so small that its scale rounds to zero, quantizes to zeros."""
    return (values / scale).masked_fill_(scale == 0, 0)


def _refuse_offset(zero_point: Tensor | None) -> None:
    if zero_point is not None and zero_point.float().any():
        raise ValueError("its zero point is not zero, which TensorRT doesn't allow")


def _apply_scale(
    in_place: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    scale: Tensor,
    axis: int,
    block_shape: Sequence[int],
) -> Tensor:
    """Combine an FP32 copy of ``x`` with its scales, whose shape gives the granularity."""
    values, scale = float32_copy(x), scale.float()
    if scale.numel() == 1 and not block_shape:
        return in_place(values, scale.reshape(()))
    if scale.ndim == 1 and x.ndim > 1:
        per_channel = along(scale, axis, x.ndim)
        if len(scale) != x.shape[axis]:
            raise ValueError(f"it has {len(scale)} scales for the {x.shape[axis]} channels of axis {axis}")
        return in_place(values, per_channel)
    if scale.ndim != x.ndim:
        raise ValueError(f"scales of shape {list(scale.shape)} don't fit data of shape {list(x.shape)}")
    if x.numel() == 0:
        return values
    implied = [-(-extent // count) for extent, count in zip(x.shape, scale.shape, strict=True)]
    blocks = _whole_blocks(x, block_shape or implied)
    grouped = _group(values, blocks)
    if grouped.shape[::2] != scale.shape:
        raise ValueError(
            f"data of shape {list(x.shape)} in blocks of {blocks} needs scales of shape "
            f"{list(grouped.shape[::2])}, not {list(scale.shape)}"
        )
    per_block = scale.reshape([extent for count in scale.shape for extent in (count, 1)])
    return _ungroup(in_place(grouped, per_block), x.shape)


def _whole_blocks(x: Tensor, block_shape: Sequence[int]) -> list[int]:
    """A block extent of -1 means the whole axis."""
    return [
        max(extent, 1) if block == -1 else block for extent, block in zip(x.shape, block_shape, strict=True)
    ]


def _group(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """Split each axis in two, blocks and places within a block, filling up the last block with zeros."""
    missing = [-extent % block for extent, block in zip(x.shape, blocks, strict=True)]
    if any(missing):
        x = F.pad(x, [amount for after in reversed(missing) for amount in (0, after)])
    return x.reshape(
        [n for extent, block in zip(x.shape, blocks, strict=True) for n in (extent // block, block)]
    )


def _ungroup(grouped: Tensor, shape: Sequence[int]) -> Tensor:
    padded = [count * block for count, block in zip(grouped.shape[::2], grouped.shape[1::2], strict=True)]
    return grouped.reshape(padded)[tuple(slice(extent) for extent in shape)]
