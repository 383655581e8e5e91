"""Joins packed matrices by rows: the experts of a mixture, or projections that read one input."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trt_quant.formats import WHOLE, Format, PackedWeight, arithmetic


def stack_rows(
    matrices: Sequence[PackedWeight], shape: Sequence[int]
) -> tuple[PackedWeight, Tensor | None] | None:
    """Stack experts' matrices in this shape, as `concatenate_rows` does. Return None if they don't fit."""
    first = matrices[0]
    if len({_layout(matrix) for matrix in matrices}) > 1 or first.shape[-1] * first.format.element.bits % 8:
        return None
    return concatenate_rows(matrices, shape, first.format.replace(block=(1, _row_extent(first))))


def concatenate_rows(
    matrices: Sequence[PackedWeight], shape: Sequence[int], format: Format
) -> tuple[PackedWeight, Tensor | None]:
    """Put the matrices' rows one after another, in a format that has scales for each row.

    The result has one global scale, so NVFP4 also gives a factor for each row, by which to multiply it.
    """
    first = matrices[0]
    scale = _cat_bytes([_for_each_row(matrix, matrix.scale) for matrix in matrices])
    offset = None
    if any(matrix.offset is not None for matrix in matrices):
        zeros = (torch.zeros(m.scale.shape) if m.offset is None else m.offset for m in matrices)
        offset = torch.cat([*map(_for_each_row, matrices, zeros)])
    global_scale = factor = None
    if first.global_scale is not None:
        scales = torch.cat(
            [m.global_scale.expand(m.shape[0]) for m in matrices if m.global_scale is not None]
        )
        # With the smallest one, a matmul's result is nowhere larger than the model's.
        global_scale = scales[scales > 0].min() if (scales > 0).any() else torch.ones(())
        factor = None if (scales == global_scale).all() else (scales / global_scale).reshape(shape[:-1])
    payload = torch.cat([matrix.payload for matrix in matrices])
    return PackedWeight(payload, scale, global_scale, offset, shape, format, first.dtype), factor


def as_matrix(stack: PackedWeight) -> PackedWeight:
    """Return all rows of a stack as one matrix, with scales for each row."""
    *leading, columns = stack.shape
    scale = _for_each_row(stack, stack.scale)
    offset = None if stack.offset is None else _for_each_row(stack, stack.offset)
    format, shape = stack.format.replace(block=(1, _row_extent(stack))), (math.prod(leading), columns)
    return PackedWeight(stack.payload, scale, stack.global_scale, offset, shape, format, stack.dtype)


def _layout(matrix: PackedWeight) -> tuple[object, ...]:
    format = matrix.format
    return (
        format.family,
        _row_extent(matrix),
        matrix.shape[1:],
        matrix.scale.dtype,
        matrix.global_scale is None,
    )


def _row_extent(matrix: PackedWeight) -> int:
    is_whole = matrix.scale.shape[-1] == 1 and not matrix.format.is_microscaled
    return WHOLE if is_whole else matrix.format.block[-1]


def _for_each_row(matrix: PackedWeight, per_block: Tensor) -> Tensor:
    down_the_rows = matrix.format.replace(block=(*matrix.format.block_of_rank(len(matrix.shape))[:-1], 1))
    return arithmetic.spread(per_block, down_the_rows, matrix.shape).expand(*matrix.shape[:-1], -1)


def _cat_bytes(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors of any type. Torch has no kernel for some 8-bit floats."""
    dense = (torch.empty(part.shape, dtype=part.dtype).copy_(part) for part in parts)
    return torch.cat([part.view(torch.uint8) for part in dense]).view(parts[0].dtype)
