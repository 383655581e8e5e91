"""Reshapes, slices, broadcasts and gathers of a `Value`, with sizes that may be known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trt_quant.converters.values import Value
from trt_quant.upstream import trt

Size = int | Value
"""A fixed size, or an INT64 value of shape [1]."""


def size_of(value: Value, axis: int) -> Any:
    """Return the length of an axis as a `Size`."""
    if (size := value.shape[axis]) >= 0:
        return size
    shape = value.of(value.ctx.net.add_shape(value.tensor))
    return take(shape, Value(value.ctx, torch.tensor([axis % value.rank])), 0)


def sizes_of(value: Value) -> list[Any]:
    return [size_of(value, axis) for axis in range(value.rank)]


def product(sizes: Sequence[Size]) -> Any:
    """Multiply sizes, with one layer for each that varies."""
    total: Any = 1
    for size in sorted(sizes, key=lambda size: isinstance(size, Value)):
        total = size if is_number(total, 1) else total * size
    return total


def larger(size: Any, other: Any) -> Any:
    if isinstance(size, Value):
        return size.at_least(other)
    return other.at_least(size) if isinstance(other, Value) else max(size, other)


def smaller(size: Any, other: Any) -> Any:
    if isinstance(size, Value):
        return size.at_most(other)
    return other.at_most(size) if isinstance(other, Value) else min(size, other)


def is_number(size: Any, number: int) -> bool:
    return not isinstance(size, Value) and size == number


def vector(ctx: Any, sizes: Sequence[Size]) -> Value:
    """Join sizes into one shape tensor."""
    if not any(isinstance(size, Value) for size in sizes):
        return Value(ctx, torch.tensor(sizes, dtype=torch.int64))
    return concatenate([Value.operand(ctx, size, torch.int64, 1) for size in sizes], 0)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    layer = parts[0].ctx.net.add_concatenation([part.tensor for part in parts])
    layer.axis = axis % parts[0].rank
    return parts[0].of(layer)


def reshape(value: Value, sizes: Sequence[Any]) -> Value:
    if not any(isinstance(size, Value) for size in sizes):
        return value.reshape(tuple(sizes))
    shape = vector(value.ctx, sizes)
    layer = value.ctx.net.add_shuffle(value.tensor)
    layer.set_input(1, shape.tensor)
    # By default a size of 0 would mean the input's size on that axis.
    layer.zero_is_placeholder = False
    return value.of(layer)


def permute(value: Value, order: Sequence[int]) -> Value:
    order = [axis % value.rank for axis in order]
    if order == sorted(order):
        return value
    layer = value.ctx.net.add_shuffle(value.tensor)
    layer.second_transpose = order
    return value.of(layer)


def inverse(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def unsqueeze(value: Value, *axes: int) -> Value:
    if not axes:
        return value
    positions = vector(value.ctx, [axis % (value.rank + len(axes)) for axis in axes])
    return value.of(value.ctx.net.add_unsqueeze(value.tensor, positions.tensor))


def squeeze(value: Value, *axes: int) -> Value:
    """Move the axes to the end and drop them.

    After a plain reshape, the builder copies each part of a fused QKV projection separately.
    """
    if not axes:
        return value
    dropped = sorted({axis % value.rank for axis in axes})
    kept = [axis for axis in range(value.rank) if axis not in dropped]
    layer = value.ctx.net.add_shuffle(value.tensor)
    # A size of 0 means the input's size.
    layer.first_transpose, layer.reshape_dims = kept + dropped, trt.Dims([0] * len(kept))
    return value.of(layer)


def strided(
    value: Value,
    starts: Sequence[Size],
    sizes: Sequence[Size],
    steps: Sequence[Size],
    outside: str = "STRICT_BOUNDS",
    fill: Value | None = None,
) -> Value:
    """Add a slice layer. `outside` names the ``trt.SampleMode`` for positions beyond the input."""
    parts = (starts, sizes, steps)
    varying = {
        index: vector(value.ctx, part)
        for index, part in enumerate(parts, 1)
        if any(isinstance(size, Value) for size in part)
    }
    fixed = ([1] * value.rank if index in varying else list(part) for index, part in enumerate(parts, 1))
    layer = value.ctx.net.add_slice(value.tensor, *map(trt.Dims, fixed))
    layer.mode = getattr(trt.SampleMode, outside)
    for index, given in (varying if fill is None else {**varying, 4: fill}).items():
        layer.set_input(index, given.tensor)
    return value.of(layer)


def narrow(value: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
    """Take `length` elements along one axis."""
    axis %= value.rank
    starts, steps = [0] * value.rank, [1] * value.rank
    sizes = [length if other == axis else size_of(value, other) for other in range(value.rank)]
    return strided(value, _with(starts, axis, start), sizes, _with(steps, axis, step))


def _with(items: Sequence[Size], axis: int, item: Size) -> list[Size]:
    return [*items[:axis], item, *items[axis + 1 :]]


def broadcast(value: Value, sizes: Sequence[Size], shape: Sequence[Any]) -> Value:
    """Expand to `sizes`. `shape` is the value's shape in torch, which says which axes have length 1."""
    value = value.with_rank(len(sizes))
    shape = [*[1] * len(sizes), *shape][len(shape) :]
    repeats = [
        isinstance(old, int) and old == 1 and not is_number(new, 1)
        for old, new in zip(shape, sizes, strict=True)
    ]
    return strided(value, [0] * len(sizes), sizes, [int(not r) for r in repeats]) if any(repeats) else value


def take(value: Value, positions: Value, axis: int) -> Value:
    """Gather along one axis. On a dynamic axis, the positions must not be negative."""
    return value.of(value.ctx.net.add_gather(value.tensor, positions.tensor, axis % value.rank))
