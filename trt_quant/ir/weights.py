"""Packed weights in the graph: making them from quantized constants, and moving views into them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.errors import TrtQuantError
from trt_quant.formats import (
    WHOLE,
    Format,
    PackedWeight,
    arithmetic,
)
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import Graph, module_name
from trt_quant.ir.quantizer import Quantizer


def add_weight(graph: Graph, weight: PackedWeight, dtype: torch.dtype | None = None) -> fx.Node:
    return graph.call(DEQUANTIZE, *weight.operands()[:-1], dtype or weight.dtype)


def read_weight(graph: Graph, node: Any) -> PackedWeight | None:
    if getattr(node, "target", None) is not DEQUANTIZE:
        return None
    return weight_from_operands(*graph.value(node.args))


def weight_from_operands(*operands: Any) -> PackedWeight:
    payload, scale, global_scale, offset, shape, format, dtype = operands
    format = Format.decode(format)
    if format.element.bits == 8 and not format.is_microscaled:
        # A block as long as its dimension is no block, and the difference decides the kernel.
        extents = zip(format.block_extents(shape), shape, strict=True)
        format = format.replace(block=tuple(WHOLE if extent >= size else extent for extent, size in extents))
    return PackedWeight(payload, scale, global_scale, offset, shape, format, dtype)


def pack_with_own_arithmetic(graph: Graph, node: fx.Node, original: Any) -> fx.Node:
    """Pack the quantizer at `node` with the quantized values that the source's operator, `original`, picks.

    Libraries differ at exact ties, which 16-bit weights often hit.
    """
    quantizer = Quantizer.of(graph, node)
    assert quantizer is not None
    weight, *rest = graph.value(original.args)
    _check_finite(weight, node)
    return pack_quantizer(quantizer, original.target(weight.float(), *rest))


def pack_quantizer(quantizer: Quantizer, values: Tensor) -> fx.Node:
    graph, format = quantizer.graph, quantizer.format
    _check_finite(values, quantizer.node)
    with graph.before(quantizer.node):
        scale, zero_point = graph.value((quantizer.scale(), quantizer.zero_point))
        if values.dim() < 2:
            packed = graph.constant(
                arithmetic.fake_quantize(values, scale, zero_point, format).to(quantizer.dtype)
            )
        else:
            packed = add_weight(graph, pack(values, scale, zero_point, format), quantizer.dtype)
    graph.replace(quantizer.node, packed)
    return packed


def _check_finite(weight: Tensor, node: fx.Node) -> None:
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise TrtQuantError(
            "the weight holds NaN or infinity", where=module_name(node), remedy="Load sound weights."
        )


def pack(values: Tensor, scale: Tensor | None, zero_point: Tensor | None, format: Format) -> PackedWeight:
    """Quantize a constant to a packed weight. The arguments are those of ``fake_quantize``."""
    if format.is_microscaled:
        return PackedWeight.quantize(values, format, scale)
    assert scale is not None
    codes = arithmetic.to_codes(values, scale, zero_point, format)
    return PackedWeight.from_codes(codes, scale, format, values.dtype, zero_point=zero_point)


def rearranged(weight: PackedWeight, view: Callable[[Tensor], Tensor]) -> PackedWeight | None:
    """Apply a view to a packed weight. Returns None if its blocks would not be regular any more.

    It sends each value's block number through the view, and reads the new blocks off the result.
    """
    numbers = torch.arange(weight.scale.numel(), dtype=torch.int32).reshape(weight.scale.shape)
    moved = view(arithmetic.spread(numbers, weight.format, weight.shape).expand(weight.shape))
    if moved.dim() == 0 or moved.numel() == 0:
        return None
    format = weight.format.replace(block=tuple(_run_length(moved, axis) for axis in range(moved.dim())))
    if weight.format.is_microscaled:
        format = weight.format
    chosen = moved[tuple(slice(None, None, extent) for extent in format.block_extents(moved.shape))]
    if not torch.equal(arithmetic.spread(chosen, format, moved.shape).expand(moved.shape), moved):
        return None
    scale = weight.scale.reshape(-1, 1).view(torch.uint8)[chosen].view(weight.scale.dtype)
    offset = None if weight.offset is None else weight.offset.reshape(-1)[chosen]
    payload = format.element.pack(view(weight.codes()))
    return PackedWeight(payload, scale, weight.global_scale, offset, moved.shape, format, weight.dtype)


def _run_length(numbers: Tensor, axis: int) -> int:
    line = numbers[tuple(slice(None) if other == axis else 0 for other in range(numbers.dim()))]
    changes = (line != line[0]).nonzero()
    return int(changes[0]) if len(changes) else WHOLE


def with_positive_scales(weight: Any, where: str) -> PackedWeight:
    """Rewrite a weight so that all its scales are positive.

    ``q * -s`` is ``-q * s``, or ``(-1 - q) * s + s`` where ``-q`` does not fit.
    """
    scale, global_scale = weight.scale.float(), weight.global_scale
    step = scale if global_scale is None else scale * global_scale
    if not step.isfinite().all() or (weight.offset is not None and not weight.offset.isfinite().all()):
        raise TrtQuantError("a scale of its weight is not finite", where=where, remedy="Quantize it again.")
    if (scale > 0).all() and (global_scale is None or global_scale > 0):
        return weight
    format, offset = weight.format, weight.offset
    signs = arithmetic.spread(step.sign().to(torch.int16), format, weight.shape)
    codes = weight.codes() * signs
    if codes.max() > format.element.high:
        codes -= (signs < 0).to(codes.dtype)
        offset = (-step).clamp(min=0) + (0 if offset is None else offset)
    scale = torch.where(scale == 0, scale.abs().max() if scale.any() else 1.0, scale.abs())
    if global_scale is not None:
        global_scale = torch.where(global_scale == 0, 1.0, global_scale.abs())
    return PackedWeight.from_codes(
        codes, scale, format, weight.dtype, offset=offset, global_scale=global_scale
    )
