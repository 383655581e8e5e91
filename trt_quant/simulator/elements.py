"""TensorRT's element types: how torch holds them, and how values round to them.

This repeats arithmetic of ``trt_quant.formats`` on purpose: the simulator has to catch faults there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Torch can't compute on 4-bit types, so between layers they are unpacked into types that hold them exactly.
TORCH_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "int32": torch.int32,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "bool": torch.bool,
    "fp8": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "int4": torch.int8,
    "fp4": torch.float16,
}
PACKED = ("int4", "fp4")
STORED_AS_BYTES = (*PACKED, "fp8", "e8m0")
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "fp8": (-448, 448), "fp4": (-6, 6)}


def _fp4_pairs() -> Tensor:
    """For each byte, its two values as FP16, side by side in one 32-bit word."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float16)
    values, byte = torch.cat([magnitudes, -magnitudes]), torch.arange(256)
    return torch.stack([values[byte % 16], values[byte // 16]], dim=1).view(torch.int32).flatten()


_FP4_PAIRS = _fp4_pairs()
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def storage_dtype(dtype: str) -> torch.dtype:
    """The type in which a snapshot keeps weights of this element type."""
    return torch.uint8 if dtype in STORED_AS_BYTES else TORCH_DTYPES[dtype]


def unpack(stored: Tensor, dtype: str, shape: Sequence[int]) -> Tensor:
    """Turn a flat stored weight into its values."""
    if dtype not in PACKED:
        return stored.view(TORCH_DTYPES[dtype]).reshape(shape)
    if dtype == "fp4":
        values = _FP4_PAIRS.index_select(0, stored.int()).view(torch.float16)
    else:
        # Move each nibble to the top of a byte of its own; the arithmetic shift then extends its sign.
        words = stored.to(torch.int16)
        words |= words << 8
        high = words & -0x1000
        values = words.bitwise_left_shift_(4).bitwise_and_(0xF0).bitwise_or_(high).view(torch.int8)
        values >>= 4
    return values[: math.prod(shape)].reshape(shape)


def float32_copy(values: Tensor) -> Tensor:
    if values.dtype == torch.float8_e4m3fn:
        # Several times faster than torch's own conversion.
        return _FP8_VALUES.index_select(0, values.view(torch.uint8).flatten().int()).reshape(values.shape)
    return values.to(torch.float32, copy=True)


def nudge(quotient: Tensor, tie_bias: int) -> Tensor:
    """Move values by a few units in the last place, so that those on a rounding tie fall to one side."""
    return quotient * (1 + tie_bias * 2.0**-21) if tie_bias else quotient


def round_to(values: Tensor, dtype: str) -> Tensor:
    """Clamp FP32 values to the type's range and round them to the nearest, ties to even (E8M0: upward)."""
    if dtype == "e8m0":
        return _round_up_to_power_of_two(values)
    if dtype not in RANGES:
        return values.to(TORCH_DTYPES[dtype])
    values = values.clamp(*RANGES[dtype])
    if dtype == "fp4":
        # A half below 2, one below 4, and then two. Far faster than ``where``.
        spacing = values.abs().mul_(0.5).floor_().clamp_(0.5, 2)
        values = (values / spacing).round() * spacing
    elif dtype != "fp8":
        values = values.nan_to_num(0.0).round()
    return values.to(TORCH_DTYPES[dtype])


def _round_up_to_power_of_two(values: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(values.clamp(2.0**-127, 2.0**127))
    biased = exponent + 127 - (fraction == 0.5).int()
    return biased.masked_fill(values.isnan(), 255).to(torch.uint8).view(torch.float8_e8m0fnu)
