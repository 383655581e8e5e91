"""Converters of operators that read or write at given positions.

TensorRT leaves a negative position on a dynamic axis undefined, so these add the axis's length first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_quant.converters import layout
from trt_quant.converters.calls import Call, converts
from trt_quant.converters.values import Value
from trt_quant.ir.graph import always, fake_of, named_arguments
from trt_quant.ir.operators import aten, is_view
from trt_quant.upstream import trt


def _from_the_start(call: Call, positions: Any, length: layout.Size) -> Value:
    """Add `length` to each negative position."""
    if isinstance(positions, Tensor) and (isinstance(length, int) or not (positions < 0).any()):
        return call.value(positions % length if isinstance(length, int) else positions, torch.int64)
    positions = call.value(positions, torch.int64)
    length = length.with_rank(0) if isinstance(length, Value) else length
    return (positions + length).where(positions < 0, positions)


def _counts_up_from_zero(node: Any) -> bool:
    """Whether the indices come from an ``arange`` that is never negative, as an attention mask's do."""
    if is_view(node):
        return _counts_up_from_zero(node.args[0])
    if node.target not in (aten.arange.start_step, aten.add.Tensor):
        return False
    arguments = named_arguments(node)
    names = ("self", "other", "alpha") if node.target is aten.add.Tensor else ("start", "step")
    return all(
        _counts_up_from_zero(part) if isinstance(fake_of(part), Tensor) else always(fake_of(part) >= 0)
        for part in map(arguments.get, names)
    )


@converts(aten.select.int)
def convert_select(call: Call, values: Any, dim: int, index: Any) -> Value:
    values, fake_index = call.value(values), call.fakes[2]
    if always(fake_index < 0):
        index = layout.size_of(values, dim) + index
    elif not always(fake_index >= 0):
        index = _from_the_start(call, index, layout.size_of(values, dim))
    return layout.take(values, Value.operand(call.ctx, index, torch.int32, 0), dim)


@converts(aten.index_select.default)
def convert_index_select(call: Call, values: Any, dim: int, positions: Any) -> Value:
    taken = layout.take(_with_an_axis(call, values), _with_an_axis(call, positions), dim)
    return taken.with_rank(call.result.dim())


@converts(aten.gather.default)
def convert_gather(call: Call, values: Any, dim: int, positions: Any, sparse_grad: bool) -> Value:
    values, positions = _with_an_axis(call, values), _with_an_axis(call, positions)
    layer = call.net.add_gather_v2(values.tensor, positions.tensor, trt.GatherMode.ELEMENT)
    layer.axis = dim % values.rank
    return values.of(layer).with_rank(call.result.dim())


@converts(aten.scatter.src, aten.scatter.value)
def convert_scatter(call: Call, values: Any, dim: int, positions: Any, source: Any) -> Value:
    values, positions = _with_an_axis(call, values), _with_an_axis(call, positions)
    _, _, fake_positions, fake_source = call.fakes
    source = Value.operand(call.ctx, source, values.dtype, values.rank)
    if not isinstance(fake_source, Tensor):
        source = layout.broadcast(source, layout.sizes_of(positions), ())
    elif str(fake_source.shape) != str(fake_positions.shape):
        source = layout.strided(source, [0] * source.rank, layout.sizes_of(positions), [1] * source.rank)
    layer = call.net.add_scatter(values.tensor, positions.tensor, source.tensor, trt.ScatterMode.ELEMENT)
    layer.axis = dim % values.rank
    return values.of(layer).with_rank(call.result.dim())


def _with_an_axis(call: Call, values: Any) -> Value:
    return call.value(values).with_rank(max(len(values.shape), 1))


class _Indexed(NamedTuple):
    """A tensor whose indexed axes are merged into one.

    Attributes:
        order: The permutation that put them side by side. Where they were, it changes nothing.
        permuted: The tensor after that permutation.
        merged: The same, with one axis in their place.
        axis: That axis. Torch puts the axes of the indices in the same place.
        positions: Where the indices point on that axis.
    """

    order: list[int]
    permuted: Value
    merged: Value
    axis: int
    positions: Value


def _merge_indexed_axes(call: Call, values: Value, indices: Sequence[Any]) -> _Indexed:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    sizes, order = layout.sizes_of(values), list(range(values.rank))

    def along(axis: int) -> Value:
        if _counts_up_from_zero(call.node.args[1][axis]):
            return call.value(indices[axis], torch.int64)
        return _from_the_start(call, indices[axis], sizes[axis])

    positions = along(axes[0])
    for axis in axes[1:]:
        length = sizes[axis].with_rank(0) if isinstance(sizes[axis], Value) else sizes[axis]
        positions = positions * length + along(axis)
    if len(axes) == 1:
        return _Indexed(order, values, values, axes[0], positions)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in order if axis not in axes]
    order = [*others[:first], *axes, *others[first:]]
    permuted, kept = layout.permute(values, order), [sizes[axis] for axis in others]
    merged = layout.reshape(
        permuted, [*kept[:first], layout.product([sizes[a] for a in axes]), *kept[first:]]
    )
    return _Indexed(order, permuted, merged, first, positions)


@converts(aten.index.Tensor)
def convert_index(call: Call, values: Any, indices: list[Any]) -> Value:
    values = call.value(values)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if len(axes) == 1 and values.shape[axes[0]] >= 0:
        return layout.take(values, call.value(indices[axes[0]]), axes[0])
    indexed = _merge_indexed_axes(call, values, indices)
    return layout.take(indexed.merged, indexed.positions, indexed.axis)


@converts(aten.index_put.default)
def convert_index_put(call: Call, values: Any, indices: list[Any], source: Any, accumulate: bool) -> Value:
    order, permuted, merged, axis, positions = _merge_indexed_axes(call, call.value(values), indices)
    sizes = layout.sizes_of(merged)
    sizes[axis : axis + 1] = layout.sizes_of(positions)
    source = layout.broadcast(call.value(source, merged.dtype), sizes, call.fakes[2].shape)
    # The layer indexes the leading axis.
    leading, source_leading = (
        _to_the_front(merged.rank, axis, 1),
        _to_the_front(len(sizes), axis, positions.rank),
    )
    operands = (
        layout.permute(merged, leading),
        layout.unsqueeze(positions, -1),
        layout.permute(source, source_leading),
    )
    written = merged.of(call.net.add_scatter(*(operand.tensor for operand in operands), trt.ScatterMode.ND))
    written = layout.permute(written, layout.inverse(leading))
    if merged is not permuted:
        written = layout.reshape(written, layout.sizes_of(permuted))
    return layout.permute(written, layout.inverse(order))


def _to_the_front(rank: int, first: int, count: int) -> list[int]:
    return [*range(first, first + count), *range(first), *range(first + count, rank)]
