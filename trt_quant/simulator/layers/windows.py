"""Layers that slide a window: convolution, deconvolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.simulator.layers.registry import along, layer, require
from trt_quant.simulator.layers.shapes import pad_last_axes

_PADDING_MODES = ("explicit_round_down", "explicit_round_up", "same_upper", "same_lower")
_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_DECONVOLUTIONS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@layer("convolution", in_float32=True)
def convolution(
    x: Tensor,
    kernel_input: Tensor | None = None,
    bias_input: Tensor | None = None,
    *,
    num_output_maps: int,
    num_groups: int,
    kernel_size: list[int],
    stride: list[int],
    dilation: list[int],
    pre_padding: list[int],
    post_padding: list[int],
    padding_mode: str,
    kernel: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    rank = len(kernel_size)
    weights = _kernel(kernel_input, kernel, [num_output_maps, x.shape[-rank - 1] // num_groups, *kernel_size])
    spans = _spans(kernel_size, dilation)
    before, after = _padding(x.shape[-rank:], spans, stride, pre_padding, post_padding, padding_mode)
    if padding_mode == "explicit_round_up":
        overhang = _overhang(x.shape[-rank:], spans, stride, before, after)
        after = [amount + extra for amount, extra in zip(after, overhang, strict=True)]
    if before != after:
        x, before = pad_last_axes(x, before, after), [0] * rank
    offsets = _bias(bias_input, bias)
    y = _CONVOLUTIONS[rank](_one_batch_axis(x, rank), weights, offsets, stride, before, dilation, num_groups)
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:])


@layer("deconvolution", in_float32=True)
def deconvolution(
    x: Tensor,
    kernel_input: Tensor | None = None,
    bias_input: Tensor | None = None,
    *,
    num_output_maps: int,
    num_groups: int,
    kernel_size: list[int],
    stride: list[int],
    dilation: list[int],
    pre_padding: list[int],
    post_padding: list[int],
    padding_mode: str,
    kernel: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    require(padding_mode, _PADDING_MODES, "padding mode")
    rank = len(kernel_size)
    weights = _kernel(kernel_input, kernel, [x.shape[-rank - 1], num_output_maps // num_groups, *kernel_size])
    if padding_mode.startswith("same"):
        totals = [
            max(span - step, 0) for span, step in zip(_spans(kernel_size, dilation), stride, strict=True)
        ]
        pre_padding, post_padding = _split(totals, padding_mode)
    y = _DECONVOLUTIONS[rank](_one_batch_axis(x, rank), weights, None, stride, 0, 0, num_groups, dilation)
    y = pad_last_axes(y, [-amount for amount in pre_padding], [-amount for amount in post_padding])
    offsets = _bias(bias_input, bias)
    if offsets is not None:
        y = y + along(offsets, 1, y.ndim)
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:])


@layer("pooling", in_float32=True)
def pooling(
    x: Tensor,
    *,
    op: str,
    window_size: list[int],
    stride: list[int],
    pre_padding: list[int],
    post_padding: list[int],
    padding_mode: str,
    blend_factor: float,
    average_count_excludes_padding: bool,
) -> Tensor:
    require(op, ("max", "average", "max_average_blend"), "operation")
    rank = len(window_size)
    extents = x.shape[-rank:]
    before, after = _padding(extents, window_size, stride, pre_padding, post_padding, padding_mode)
    overhang = [0] * rank
    if padding_mode == "explicit_round_up":
        overhang = _overhang(extents, window_size, stride, before, after)

    def over_windows(values: Tensor, padding: float, outside: float, maximum: bool = False) -> Tensor:
        values = pad_last_axes(pad_last_axes(values, before, after, padding), [0] * rank, overhang, outside)
        for axis, size, step in zip(range(-rank, 0), window_size, stride, strict=True):
            windows = values.unfold(axis, size, step)
            values = windows.amax(-1) if maximum else windows.sum(-1)
        return values

    if op == "max":
        return over_windows(x.float(), -math.inf, -math.inf, maximum=True).to(x.dtype)
    counts = over_windows(torch.ones(extents), 0 if average_count_excludes_padding else 1, 0)
    average = over_windows(x, 0, 0) / counts
    if op == "average":
        return average
    return torch.lerp(over_windows(x, -math.inf, -math.inf, maximum=True), average, blend_factor)


def _kernel(run_time: Tensor | None, stored: Tensor | None, shape: list[int]) -> Tensor:
    if run_time is not None:
        if list(run_time.shape) != shape:
            raise ValueError(f"its kernel has the shape {list(run_time.shape)}, but must have {shape}")
        return run_time.float()
    if stored is None:
        raise ValueError("it has no kernel")
    return stored.float().reshape(shape)


def _bias(run_time: Tensor | None, stored: Tensor | None) -> Tensor | None:
    bias = stored if run_time is None else run_time
    return None if bias is None else bias.float().flatten()


def _one_batch_axis(x: Tensor, rank: int) -> Tensor:
    return x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :])


def _spans(kernel_size: list[int], dilation: list[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel_size, dilation, strict=True)]


def _padding(
    extents: Sequence[int],
    spans: list[int],
    stride: list[int],
    before: list[int],
    after: list[int],
    mode: str,
) -> tuple[list[int], list[int]]:
    require(mode, _PADDING_MODES, "padding mode")
    if mode.startswith("explicit"):
        return before, after
    axes = zip(extents, spans, stride, strict=True)
    return _split([max(span - 1 - (extent - 1) % step, 0) for extent, span, step in axes], mode)


def _split(totals: list[int], mode: str) -> tuple[list[int], list[int]]:
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (smaller, larger) if mode == "same_upper" else (larger, smaller)


def _overhang(
    extents: Sequence[int], spans: list[int], stride: list[int], before: list[int], after: list[int]
) -> list[int]:
    """How far the last window reaches past the padding when the output's size is rounded up."""
    axes = zip(extents, spans, stride, before, after, strict=True)
    return [(span - extent - pre - post) % step for extent, span, step, pre, post in axes]
