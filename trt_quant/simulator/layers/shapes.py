"""Layers that rearrange elements in a regular pattern."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.simulator.layers.registry import along, choose, given, layer


@layer("shuffle")
def shuffle(
    x: Tensor,
    dims_input: Tensor | None = None,
    *,
    zero_is_placeholder: bool,
    first_transpose: list[int] | None = None,
    reshape_dims: list[int] | None = None,
    second_transpose: list[int] | None = None,
) -> Tensor:
    if first_transpose is not None:
        x = x.permute(first_transpose[: x.ndim])
    dims = given(dims_input, reshape_dims)
    if dims is not None:
        if zero_is_placeholder and 0 in dims:
            dims = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(dims)]
        x = x.reshape(dims)
    return x if second_transpose is None else x.permute(second_transpose[: x.ndim])


@layer("squeeze")
def squeeze(x: Tensor, axes: Tensor) -> Tensor:
    dims = axes.flatten().tolist()
    if any(x.shape[axis] != 1 for axis in dims):
        raise ValueError(f"the axes {dims} of shape {list(x.shape)} are not all of length 1")
    return x.squeeze(dims)


@layer("unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis + rank if axis < 0 else axis for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


@layer("concatenation")
def concatenation(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@layer("padding")
def padding(x: Tensor, *, pre_padding: list[int], post_padding: list[int]) -> Tensor:
    return pad_last_axes(x, pre_padding, post_padding)


def pad_last_axes(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    """Negative amounts crop."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _refuse_outside(index: Tensor, extent: int) -> Tensor:
    raise ValueError(f"it reads positions {int(index[0])} to {int(index[-1])} of an axis of length {extent}")


def _reflect(index: Tensor, extent: int) -> Tensor:
    period = max(2 * extent - 2, 1)
    return torch.minimum(index % period, -index % period)


_OUT_OF_BOUNDS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "strict_bounds": _refuse_outside,
    "wrap": lambda index, extent: index % extent,
    "clamp": lambda index, extent: index.clamp(0, extent - 1),
    "reflect": _reflect,
    # Position ``extent`` is where the fill value is appended.
    "fill": lambda index, extent: index.masked_fill((index < 0) | (index >= extent), extent),
}


@layer("slice")
def strided_slice(
    x: Tensor,
    start_input: Tensor | None = None,
    shape_input: Tensor | None = None,
    stride_input: Tensor | None = None,
    fill_value: Tensor | None = None,
    axes_input: Tensor | None = None,
    *,
    mode: str,
    start: list[int] | None = None,
    shape: list[int] | None = None,
    stride: list[int] | None = None,
    axes: list[int] | None = None,
) -> Tensor:
    bring_inside = choose(_OUT_OF_BOUNDS, mode, "mode")
    sliced = given(axes_input, axes) or range(x.ndim)
    starts, sizes, steps = given(start_input, start), given(shape_input, shape), given(stride_input, stride)
    if any(size < 0 for size in sizes):
        raise ValueError(f"its size {sizes} is negative")
    if 0 in sizes:
        extents = list(x.shape)
        for axis, size in zip(sliced, sizes, strict=True):
            extents[axis] = size
        return x.new_empty(extents)
    for axis, first, size, step in zip(sliced, starts, sizes, steps, strict=True):
        extent, last = x.shape[axis], first + (size - 1) * step
        is_inside = 0 <= first < extent and 0 <= last < extent
        if is_inside and step == 1:
            x = x if size == extent else x.narrow(axis, first, size)
        elif is_inside and step == 0:
            x = x.narrow(axis, first, 1).expand(*x.shape[:axis], size, *x.shape[axis:][1:])
        else:
            index = first + step * torch.arange(size)
            if not is_inside:
                index = bring_inside(index, extent)
                x = _append_fill(x, axis, fill_value) if mode == "fill" else x
            x = x.index_select(axis, index)
    return x


def _append_fill(x: Tensor, axis: int, fill_value: Tensor | None) -> Tensor:
    value = x.new_zeros(()) if fill_value is None else fill_value.to(x.dtype).reshape(())
    return torch.cat([x, value.expand(*x.shape[:axis], 1, *x.shape[axis:][1:])], axis)


@layer("reverse_sequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, sequence_axis: int) -> Tensor:
    position = along(torch.arange(x.shape[sequence_axis]), sequence_axis, x.ndim)
    length = along(lengths.long(), batch_axis, x.ndim)
    source = torch.where(position < length, length - 1 - position, position)
    return x.gather(sequence_axis, source.expand(x.shape))
