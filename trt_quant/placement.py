"""Where quantization pays in TensorRT. The quantizer, autoquant and the advice all read these rules.

`capabilities` says which kernels exist. This file says where a Q/DQ must stand to reach one, and for which
shapes that is worth it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

SMALLEST_WIDTH = 16
"""Tensor cores work on tiles of this many channels, and pad anything narrower."""

KERNEL_SOURCE_BYTES = 135_000
"""What each distinct generated kernel adds to a TensorRT-RTX plan, at most."""

_LARGEST_FP8_WINDOW = 32


def output_axis(*, transposed: bool) -> int:
    """The axis of a weight's per-channel scales. Transposed convolutions and ``x @ w`` have inputs first."""
    return 1 if transposed else 0


def why_matmul_stays_float(inputs: int, outputs: int) -> str | None:
    if min(inputs, outputs) < SMALLEST_WIDTH:
        return f"a matmul from {inputs} to {outputs} features is too narrow for a low-precision kernel"
    return None


def why_convolution_stays_float(
    shape: Sequence[int], family: str, *, groups: int = 1, transposed: bool = False
) -> str | None:
    """`shape` is the weight's."""
    if groups > 1:
        return "a grouped convolution gains little or nothing from a low-precision kernel"
    inputs, outputs = shape[:2] if transposed else (shape[1], shape[0])
    if min(inputs, outputs) < SMALLEST_WIDTH + (family == "fp8"):
        return f"a convolution from {inputs} to {outputs} channels is too narrow for a low-precision kernel"
    if family == "fp8" and math.prod(shape[2:]) > _LARGEST_FP8_WINDOW:
        return f"TensorRT has no FP8 kernel for a window of more than {_LARGEST_FP8_WINDOW} values"
    return None
