"""Layers that make tensors instead of transforming them."""

from __future__ import annotations

import torch
from torch import Tensor

from trt_quant.simulator.elements import TORCH_DTYPES, unpack
from trt_quant.simulator.layers.registry import along, choose, given, layer, require


@layer("constant")
def constant(*, shape: list[int], dtype: str, weights: Tensor) -> Tensor:
    return unpack(weights, dtype, shape)


@layer("shape")
def shape_of(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@layer("fill")
def fill(
    shape_input: Tensor | None = None,
    alpha_input: Tensor | None = None,
    beta_input: Tensor | None = None,
    *,
    op: str,
    to_type: str,
    shape: list[int] | None = None,
    alpha: float = 0,
    beta: float = 1,
) -> Tensor:
    require(op, ("linspace", "random_uniform", "random_normal"), "operation")
    dtype = choose(TORCH_DTYPES, to_type, "type")
    extents = given(shape_input, shape)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    first = torch.tensor(given(alpha_input, alpha), dtype=wide)
    second = torch.tensor(given(beta_input, beta), dtype=wide)
    if op == "random_uniform":
        return (first + (second - first) * torch.rand(extents)).to(dtype)
    if op == "random_normal":
        return (first + second * torch.randn(extents)).to(dtype)
    values = first.reshape(()).expand(extents)
    for axis, (extent, step) in enumerate(zip(extents, second.expand(len(extents)), strict=True)):
        values = values + along(torch.arange(extent) * step, axis, len(extents))
    return values.to(dtype)


@layer("assertion")
def assertion(condition: Tensor, *, message: str) -> tuple[()]:
    if not condition.all():
        raise ValueError(f"the assertion fails ({message})")
    return ()
