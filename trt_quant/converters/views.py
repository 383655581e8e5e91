"""Converters of operators that rearrange, repeat, slice or pad a tensor in a regular pattern."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trt_quant.converters import layout
from trt_quant.converters.calls import Call, computing_type, converts
from trt_quant.converters.values import Value
from trt_quant.ir.graph import always
from trt_quant.ir.operators import aten

_PADDINGS = {
    getattr(aten, f"{kind}_pad{rank}d").default: mode
    for kind, mode in (("reflection", "REFLECT"), ("replication", "CLAMP"))
    for rank in (1, 2, 3)
}

_OPEN_END = 2**62


def _fixed_where_known(sizes: Sequence[Any], shape: Sequence[Any]) -> list[Any]:
    """Replace each size that torch knows to be fixed by its number, so that TensorRT knows it too."""
    return [known if isinstance(known, int) else size for size, known in zip(sizes, shape, strict=True)]


@converts(aten.reshape.default)
def convert_reshape(call: Call, values: Any, sizes: list[Any]) -> Value:
    return layout.reshape(call.value(values), _fixed_where_known(sizes, call.result.shape))


@converts(aten.permute.default)
def convert_permute(call: Call, values: Value, order: list[int]) -> Value:
    return layout.permute(values, order)


@converts(aten.unsqueeze.default)
def convert_unsqueeze(call: Call, values: Value, dim: int) -> Value:
    return layout.unsqueeze(values, dim)


@converts(aten.squeeze.dim, aten.squeeze.dims)
def convert_squeeze(call: Call, values: Value, dims: int | list[int]) -> Value:
    """A dynamic axis stays, as it does in the exported graph."""
    shape, dims = call.fakes[0].shape, [dims] if isinstance(dims, int) else dims
    return layout.squeeze(values, *(axis for axis in dims if shape and always(shape[axis] == 1)))


@converts(aten.expand.default)
def convert_expand(call: Call, values: Any, sizes: list[Any], implicit: bool) -> Value:
    values = call.value(values)
    sizes = [
        layout.size_of(values, axis) if layout.is_number(size, -1) else size
        for axis, size in enumerate(sizes, -len(sizes))
    ]
    return layout.broadcast(values, _fixed_where_known(sizes, call.result.shape), call.fakes[0].shape)


@converts(aten.repeat.default)
def convert_repeat(call: Call, values: Any, counts: list[Any]) -> Value:
    values = call.value(values).with_rank(len(counts))
    sizes = [layout.product(pair) for pair in zip(layout.sizes_of(values), counts, strict=True)]
    return layout.strided(values, [0] * len(counts), sizes, [1] * len(counts), "WRAP") if counts else values


@converts(aten.cat.default)
def convert_cat(call: Call, parts: list[Any], dim: int) -> Value:
    return layout.concatenate([call.value(part, call.result.dtype) for part in parts], dim)


@converts(aten.slice.Tensor)
def convert_slice(call: Call, values: Any, dim: int, start: Any, end: Any, step: Any) -> Value:
    values, (fake, _, fake_start, fake_end, _) = call.value(values), call.fakes
    first = 0 if start is None else _bound(values, dim, start, fake_start, fake.shape[dim])
    length = call.result.shape[dim]
    if not isinstance(length, int):
        is_open = end is None or (isinstance(end, int) and end >= _OPEN_END)
        length = (
            layout.size_of(values, dim) if is_open else _bound(values, dim, end, fake_end, fake.shape[dim])
        )
        if not layout.is_number(first, 0):
            length = length - first if is_open else layout.larger(length - first, 0)
        if not layout.is_number(step, 1):
            length = (length + (step - 1)) // step
    return layout.narrow(values, dim, first, length, step)


def _bound(values: Value, dim: int, bound: Any, fake_bound: Any, fake_length: Any) -> Any:
    """Return a slice's bound as a position from 0 to the axis's length. A negative one counts from the end.

    Only the steps that some sizes need become layers.
    """
    if always(fake_bound >= 0) and always(fake_bound <= fake_length):
        return bound
    length = layout.size_of(values, dim)
    if always(fake_bound >= 0):
        return layout.smaller(bound, length)
    from_the_end = length + bound
    if not always(fake_length + fake_bound >= 0):
        from_the_end = layout.larger(from_the_end, 0)
    return from_the_end if always(fake_bound < 0) else from_the_end.where(bound < 0, bound.at_most(length))


@converts(aten.split.Tensor, aten.split_with_sizes.default)
def convert_split(call: Call, values: Any, sizes: Any, dim: int) -> list[Value]:
    values, parts = call.value(values), []
    start: Any = 0
    for index, fake in enumerate(call.result):
        if isinstance(fake.shape[dim], int):
            length = fake.shape[dim]
        elif isinstance(sizes, list | tuple):
            length = sizes[index]
        else:
            length = sizes if index + 1 < len(call.result) else layout.size_of(values, dim) - start
        parts.append(layout.narrow(values, dim, start, length))
        start = length if index == 0 else start + length
    return parts


@converts(aten.flip.default)
def convert_flip(call: Call, values: Value, dims: list[int]) -> Value:
    if values.rank == 0:
        return values
    sizes, flipped = layout.sizes_of(values), {axis % values.rank for axis in dims}
    starts = [size - 1 if axis in flipped else 0 for axis, size in enumerate(sizes)]
    return layout.strided(values, starts, sizes, [-1 if axis in flipped else 1 for axis in range(len(sizes))])


@converts(aten.roll.default)
def convert_roll(call: Call, values: Any, shifts: list[Any], dims: list[int]) -> Value:
    values = call.value(values)
    if not dims:
        rolled = convert_roll(call, values.reshape((-1,)), shifts, [0])
        return layout.reshape(rolled, layout.sizes_of(values))
    sizes = layout.sizes_of(values)
    starts: list[Any] = [0] * values.rank
    for shift, axis in zip(shifts, dims, strict=True):
        start = starts[axis] - shift
        starts[axis] = start - start // sizes[axis] * sizes[axis]
    return layout.strided(values, starts, sizes, [1] * values.rank, "WRAP")


@converts(aten.constant_pad_nd.default, *_PADDINGS)
def convert_pad(call: Call, values: Any, amounts: list[Any], number: Any = None) -> Value:
    values = call.value(values)
    if all(layout.is_number(amount, 0) for amount in amounts):
        return values
    sizes = layout.sizes_of(values)
    starts: list[Any] = [0] * values.rank
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        starts[-axis], total = 0 - before, before + after
        sizes[-axis] = sizes[-axis] if layout.is_number(total, 0) else sizes[-axis] + total
    sizes, steps = _fixed_where_known(sizes, call.result.shape), [1] * values.rank
    if number is None:
        return layout.strided(values, starts, sizes, steps, _PADDINGS[call.node.target])
    values = values.to(computing_type(values.dtype))
    return layout.strided(
        values, starts, sizes, steps, "FILL", Value.operand(call.ctx, number, values.dtype, 0)
    )
