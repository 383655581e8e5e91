"""Rewrites pooling into the forms that TensorRT's pooling layer computes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from trt_quant.compiler.convertibility.limits import is_uneven_adaptive_pool
from trt_quant.converters.pooling import per_axis
from trt_quant.ir.graph import Graph, fake_of, named_arguments, set_argument
from trt_quant.ir.operators import ADAPTIVE_POOLS, aten
from trt_quant.ir.tracing import inline

_MAX_POOLS = {
    aten.max_pool2d.default: aten.max_pool2d.default,
    aten.max_pool3d.default: aten.max_pool3d.default,
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}


def rewrite_pooling(graph: Graph) -> None:
    """Remove ``ceil_mode``, ``divisor_override``, unused indices and windows of unequal size.

    max_pool2d(x, 2, ceil_mode=True)   ->  max_pool2d(pad(x, -inf), 2)
    avg_pool2d(x, 2, ceil_mode=True)   ->  avg_pool2d(pad(x), 2) / avg_pool2d(pad(ones), 2)
    adaptive_avg_pool(x of 5, to 2)    ->  cat([mean(x[0:3]), mean(x[2:5])])
    """
    for node in graph.calls(*_MAX_POOLS):
        with graph.before(node):
            _plain_max_pool(graph, node)
    for node in graph.calls(aten.avg_pool2d.default, aten.avg_pool3d.default):
        _drop_idle_ceil_mode(node)
        with graph.before(node):
            _plain_average_pool(graph, node)
    for node in graph.calls(*ADAPTIVE_POOLS):
        values, pooled = node.args
        sizes = (*fake_of(values).shape[-len(pooled) :], *pooled)
        if is_uneven_adaptive_pool(node) and all(isinstance(size, int) for size in sizes):
            with graph.before(node):
                graph.replace(node, inline(graph, _average_windows, values, tuple(pooled)))
    graph.remove_unused()


def _drop_idle_ceil_mode(node: fx.Node) -> None:
    """Turn ``ceil_mode`` off where the windows fit exactly, as in ResNet-D."""
    arguments = named_arguments(node)
    rank = 2 if node.target is aten.avg_pool2d.default else 3
    window = arguments["kernel_size"]
    geometry = (window, arguments["stride"] or window, arguments["padding"])
    axes = zip(
        fake_of(node.args[0]).shape[-rank:], *(per_axis(sizes, rank) for sizes in geometry), strict=True
    )
    if arguments["ceil_mode"] and all(
        isinstance(size, int) and (size + 2 * padding - extent) % step == 0
        for size, extent, step, padding in axes
    ):
        set_argument(node, "ceil_mode", False)


def _plain_average_pool(graph: Graph, node: fx.Node) -> None:
    """Pad instead of ``ceil_mode``, and then correct each window's divisor."""
    values, window, stride, padding, ceil_mode, counts_padding, divisor = named_arguments(node).values()
    if (ceil_mode or divisor) and len(node.all_input_nodes) == 1 and fake_of(node).is_floating_point():
        rank = 2 if node.target is aten.avg_pool2d.default else 3
        geometry = (tuple(per_axis(sizes, rank)) for sizes in (window, stride or window, padding))
        average = inline(graph, _padded_average, values, *geometry, ceil_mode, counts_padding, divisor)
        graph.replace(node, average)


def _padded_average(
    values: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    rank = len(window)
    pool = aten.avg_pool2d.default if rank == 2 else aten.avg_pool3d.default
    margins = [before for before in reversed(padding) for _ in range(2)]
    sides = _ceil_mode_sides(window, stride, padding) if ceil_mode else margins
    means = pool(aten.constant_pad_nd(values, sides), window, stride)
    if divisor:
        return means * (math.prod(window) / divisor)
    counted = torch.full((1, *values.shape[-rank:]), 1.0, dtype=torch.float32, device=values.device)
    counted = aten.constant_pad_nd(counted, margins, float(counts_padding))
    counted = aten.constant_pad_nd(
        counted, [side - margin for side, margin in zip(sides, margins, strict=True)]
    )
    return means / pool(counted, window, stride).to(values.dtype)


def _ceil_mode_sides(window: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> list[int]:
    """Return the padding, in the order of ``pad``, that gives the windows of ``ceil_mode`` at any size."""
    sides: list[int] = []
    for extent, step, before in zip(window, stride, padding, strict=True):
        # The last window may overhang, but must start within the input.
        sides[:0] = before, min(before + step - 1, extent - 1)
    return sides


def _average_windows(values: Tensor, pooled: tuple[int, ...]) -> Tensor:
    for axis, count in zip(range(-len(pooled), 0), pooled, strict=True):
        size = values.shape[axis]
        bounds = [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
        windows = [values.narrow(axis, start, end - start) for start, end in bounds]
        values = torch.cat([window.mean(axis, keepdim=True) for window in windows], axis)
    return values


def _plain_max_pool(graph: Graph, node: fx.Node) -> None:
    """Drop the indices if nothing reads them, and pad instead of ``ceil_mode``."""
    values, window, stride, padding, dilation, ceil_mode = named_arguments(node).values()
    has_indices = not isinstance(fake_of(node), Tensor)
    if set(dilation) != {1} or (has_indices and any(u.args[1] and u.users for u in node.users)):
        return
    pool = _MAX_POOLS[node.target]
    rank = 2 if pool is aten.max_pool2d.default else 3
    window, stride, padding = (per_axis(sizes, rank) for sizes in (window, stride or window, padding))
    if ceil_mode:
        if len(node.all_input_nodes) > 1 or not fake_of(values).is_floating_point():
            return
        sides = _ceil_mode_sides(window, stride, padding)
        values = graph.call(aten.constant_pad_nd.default, values, sides, -math.inf)
        padding = [0] * rank
    pooled = graph.call(pool, values, window, stride, padding)
    graph.replace(node, [pooled, pooled] if has_indices else pooled)
