"""Layers that interpolate: resize and grid sample."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.simulator.layers.registry import along, choose, given, layer, require

# Output positions, the input's extent and the output's -> positions in the input.
_COORDINATES: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "align_corners": lambda position, old, new: position * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda position, old, new: position * old / new,
    "half_pixel": lambda position, old, new: (position + 0.5) * old / new - 0.5,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "half_up": lambda position: (position + 0.5).floor(),
    "half_down": lambda position: (position - 0.5).ceil(),
}


@layer("resize", in_float32=True)
def resize(
    x: Tensor,
    shape_input: Tensor | None = None,
    *,
    resize_mode: str,
    coordinate_transformation: str,
    selector_for_single_pixel: str,
    nearest_rounding: str,
    exclude_outside: int,
    cubic_coeff: float,
    shape: list[int] | None = None,
    scales: list[float] | None = None,
) -> Tensor:
    require(resize_mode, ("nearest", "linear", "cubic"), "mode")
    require(selector_for_single_pixel, ("formula", "upper"), "selector for a single pixel")
    to_input = choose(_COORDINATES, coordinate_transformation, "coordinate transformation")
    extents = given(shape_input, shape) or [
        math.floor(np.float32(extent) * np.float32(scale))
        for extent, scale in zip(x.shape, scales or (), strict=True)
    ]
    for axis, (old, new) in enumerate(zip(x.shape, extents, strict=True)):
        if old == new:
            continue
        source = to_input(torch.arange(new, dtype=torch.float64), old, new)
        if new == 1 and selector_for_single_pixel == "upper":
            source = torch.zeros_like(source)
        if resize_mode == "nearest":
            nearest = choose(_ROUNDINGS, nearest_rounding, "rounding")(source)
            x = x.index_select(axis, nearest.long().clamp(0, old - 1))
        else:
            x = _interpolate(
                x, axis, source, cubic_coeff if resize_mode == "cubic" else None, exclude_outside
            )
    return x


def _interpolate(
    x: Tensor, axis: int, source: Tensor, cubic_coeff: float | None, exclude_outside: int
) -> Tensor:
    offsets = torch.arange(2) if cubic_coeff is None else torch.arange(-1, 3)
    taps = source.floor().long() + offsets[:, None]
    distance = (taps - source).abs()
    weights = 1 - distance if cubic_coeff is None else _cubic_weights(distance, cubic_coeff)
    inside = taps.clamp(0, x.shape[axis] - 1)
    if exclude_outside:
        weights = weights * (taps == inside)
        weights = weights / weights.sum(0)
    terms = [
        x.index_select(axis, tap) * along(weight.float(), axis, x.ndim)
        for tap, weight in zip(inside, weights, strict=True)
    ]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _cubic_weights(distance: Tensor, a: float) -> Tensor:
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, near, far)


@layer("grid_sample", in_float32=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, interpolation_mode: str, align_corners: bool, sample_mode: str
) -> Tensor:
    modes = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
    borders = {"fill": "zeros", "clamp": "border", "reflect": "reflection"}
    mode, border = (
        choose(modes, interpolation_mode, "interpolation"),
        choose(borders, sample_mode, "sample mode"),
    )
    return F.grid_sample(x, grid, mode, border, align_corners)
