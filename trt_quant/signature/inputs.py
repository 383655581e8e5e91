"""`Input`: a description of an input, instead of an example tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import Range, ShapeRange


@dataclass(frozen=True, init=False)
class Input(ShapeRange):
    """An input with one `shape`, or with any shape from `min_shape` to `max_shape`.

    TensorRT tunes for `opt_shape`, which defaults to `max_shape`.
    """

    dtype: torch.dtype

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        ranged = (min_shape, max_shape if opt_shape is None else opt_shape, max_shape)
        if shape is not None and ranged == (None, None, None):
            ranged = (shape, shape, shape)
        elif shape is not None or None in ranged:
            raise TrtQuantError("an Input needs one shape or a range", remedy=_USAGE)
        if not all(isinstance(s, Sequence) and all(type(size) is int for size in s) for s in ranged):
            raise TrtQuantError("an Input's shape is a sequence of integers", remedy=_USAGE)
        low, opt, high = (tuple(s or ()) for s in ranged)
        if not len(low) == len(opt) == len(high) or not all(
            0 <= a <= b <= c for a, b, c in zip(low, opt, high, strict=True)
        ):
            raise TrtQuantError(
                f"the Input shapes {list(low)}, {list(opt)} and {list(high)} are no range",
                remedy="Give them one rank, and 0 <= min <= opt <= max in each dimension.",
            )
        if not isinstance(dtype, torch.dtype):
            raise TrtQuantError(f"an Input's dtype is a torch.dtype, not {dtype!r}", remedy=_USAGE)
        vars(self).update(min_shape=low, opt_shape=opt, max_shape=high, dtype=dtype)

    @staticmethod
    def of_ranges(dimensions: Iterable[Range | int], dtype: torch.dtype) -> Input:
        return Input(**vars(ShapeRange.of(dimensions)), dtype=dtype)


_USAGE = (
    "Write Input((8, 3), dtype=torch.half) or Input(min_shape=(1, 3), opt_shape=(8, 3), max_shape=(32, 3))."
)


def as_input(value: Any) -> Any:
    """Convert Torch-TensorRT's ``Input`` to ours. Any other value is returned unchanged."""
    if type(value).__name__ != "Input" or not type(value).__module__.startswith("torch_tensorrt"):
        return value
    dtype = value.dtype.to(torch.dtype, use_default=True)
    if isinstance(value.shape, dict):
        return Input(**{key: tuple(shape) for key, shape in value.shape.items()}, dtype=dtype)
    return Input(tuple(value.shape), dtype=dtype)
