"""Layers that combine elements along whole axes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from trt_quant.simulator.elements import TORCH_DTYPES
from trt_quant.simulator.layers.registry import along, axes_of, choose, given, layer, require
from trt_quant.simulator.layers.shapes import pad_last_axes


@layer("matrix_multiply", in_float32=True)
def matrix_multiply(a: Tensor, b: Tensor, *, op0: str, op1: str) -> Tensor:
    product = _as_matrix(a, op0, vector_axis=-2) @ _as_matrix(b, op1, vector_axis=-1)
    return product.squeeze([axis for axis, op in ((-2, op0), (-1, op1)) if op == "vector"])


def _as_matrix(x: Tensor, op: str, vector_axis: int) -> Tensor:
    require(op, ("none", "transpose", "vector"), "matrix operation")
    if op == "vector":
        return x.unsqueeze(vector_axis)
    return x.mT if op == "transpose" else x


@layer("einsum", in_float32=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@layer("reduce", in_float32=True)
def reduce(x: Tensor, *, op: str, axes: int, keep_dims: bool) -> Tensor:
    require(op, ("sum", "prod", "max", "min", "avg"), "operation")
    dims = axes_of(axes)
    if not dims:
        return x
    count = math.prod(x.shape[axis] for axis in dims)
    if op == "prod":
        for axis in dims:
            x = x.prod(axis, keepdim=True, dtype=x.dtype)
    elif op in ("sum", "avg"):
        x = x.sum(dims, keepdim=True, dtype=x.dtype)
        if op == "avg":
            x = torch.div(x, count, rounding_mode=None if x.is_floating_point() else "trunc")
    elif count == 0:
        lowest, highest = _limits(x.dtype)
        shape = [1 if axis in dims else extent for axis, extent in enumerate(x.shape)]
        x = x.new_full(shape, lowest if op == "max" else highest)
    else:
        x = x.amax(dims, keepdim=True) if op == "max" else x.amin(dims, keepdim=True)
    return x if keep_dims else x.squeeze(dims)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@layer("cumulative", in_float32=True)
def cumulative(x: Tensor, axis_input: Tensor, *, op: str, exclusive: bool, reverse: bool) -> Tensor:
    require(op, ("sum",), "operation")
    axis = int(axis_input)
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive and x.shape[axis]:
        sums = sums.roll(1, axis).index_fill(axis, torch.tensor(0), 0)
    return sums.flip(axis) if reverse else sums


@layer("topk")
def topk(
    x: Tensor, k_input: Tensor | None = None, *, op: str, axes: int, k: int = 1, indices_type: str = "int32"
) -> tuple[Tensor, Tensor]:
    (axis,) = axes_of(axes)
    count = given(k_input, k)
    # A stable sort settles ties in favour of the lower index.
    values, indices = x.sort(
        dim=axis, descending=choose({"max": True, "min": False}, op, "operation"), stable=True
    )
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count).to(TORCH_DTYPES[indices_type])


@layer("softmax", in_float32=True)
def softmax(x: Tensor, *, axes: int) -> Tensor:
    (axis,) = axes_of(axes)
    return x.softmax(axis)


@layer("normalization", in_float32=True)
def normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, axes: int, epsilon: float, num_groups: int
) -> Tensor:
    if num_groups == 1:
        return _standardize(x, axes_of(axes), epsilon) * scale + bias
    grouped = x.unflatten(1, (num_groups, -1))
    standard = _standardize(grouped, list(range(2, grouped.ndim)), epsilon).flatten(1, 2)
    # Version 1 of the layer has a scale and a bias for each group, version 2 for each channel.
    scale, bias = (
        along(v.flatten().repeat_interleave(x.shape[1] // v.numel()), 1, x.ndim) for v in (scale, bias)
    )
    return standard * scale + bias


def _standardize(x: Tensor, dims: list[int], epsilon: float) -> Tensor:
    centered = x - x.mean(dims, keepdim=True)
    return centered * (centered.square().mean(dims, keepdim=True) + epsilon).rsqrt()


@layer("lrn", in_float32=True)
def local_response_normalization(
    x: Tensor, *, window_size: int, alpha: float, beta: float, k: float
) -> Tensor:
    squares = pad_last_axes(x.square().movedim(-3, -1), [(window_size - 1) // 2], [window_size // 2])
    return x / (k + alpha * squares.unfold(-1, window_size, 1).mean(-1).movedim(-1, -3)) ** beta
