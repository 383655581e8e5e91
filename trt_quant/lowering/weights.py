"""Packed weights in the graph: making them from quantized constants, and moving views into them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.errors import TrtQuantError
from trt_quant.formats import WHOLE, Format, PackedWeight, arithmetic
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.lowering.graph import Graph, aten, fake_of, module_name
from trt_quant.lowering.quantizer import Quantizer, quantizers

_VIEWS = (
    aten.reshape.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.split_with_sizes.default,
    aten.split.Tensor,
)
_SLICES = (aten.slice.Tensor, aten.select.int)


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


def pack_weights(graph: Graph) -> None:
    """A quantizer on a constant becomes a packed weight, with the views that follow it folded in."""
    for quantizer in quantizers(graph):
        if all(map(graph.is_constant, quantizer.node.all_input_nodes)):
            _pack_quantizer(quantizer, graph.value(quantizer.input))
    for node in graph.calls(DEQUANTIZE):
        _absorb_views(graph, node)
    _share_equal_weights(graph)
    graph.remove_unused()


def pack_with_own_arithmetic(graph: Graph, node: fx.Node, original: Any) -> fx.Node:
    """Pack the quantizer at `node` with the codes that the source's operator, `original`, picks.

    Libraries differ at exact ties, which 16-bit weights often hit.
    """
    quantizer = Quantizer.of(graph, node)
    assert quantizer is not None
    weight, *rest = graph.value(original.args)
    _check_finite(weight, node)
    return _pack_quantizer(quantizer, original.target(weight.float(), *rest))


def _pack_quantizer(quantizer: Quantizer, values: Tensor) -> fx.Node:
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
    """The weight that a quantizer makes of a constant; the arguments are those of ``fake_quantize``."""
    if format.is_microscaled:
        return PackedWeight.quantize(values, format, scale)
    assert scale is not None
    codes = arithmetic.to_codes(values, scale, zero_point, format)
    return PackedWeight.from_codes(codes, scale, format, values.dtype, zero_point=zero_point)


def rearranged(weight: PackedWeight, view: Callable[[Tensor], Tensor]) -> PackedWeight | None:
    """The weight after a view, or None if its blocks would not be regular any more.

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


def _absorb_views(graph: Graph, node: fx.Node) -> None:
    """Only where the weight has no other use, or it would be stored twice."""
    if len(node.users) > 1 and not all(user.target in _SLICES for user in node.users):
        return
    weight = read_weight(graph, node)
    assert weight is not None
    for first in list(node.users):
        # A chain is tried whole too: padded or interleaved blocks are regular only at its end.
        for chain in reversed(_chains(graph, first)):
            moved = rearranged(weight, lambda tensor, chain=chain: _apply(chain, tensor))  # type: ignore[misc]
            if moved is not None:
                with graph.before(chain[-1]):
                    graph.replace(chain[-1], add_weight(graph, moved))
                if chain[-1].target is not operator.getitem:
                    break


def _chains(graph: Graph, node: fx.Node, before: tuple[fx.Node, ...] = ()) -> list[tuple[fx.Node, ...]]:
    """The runs of views that start here, shortest first."""
    if node.target not in _VIEWS or len(node.all_input_nodes) > 1:
        return []
    chain = (*before, node)
    if not isinstance(fake_of(node), Tensor):
        return [(*chain, user) for user in node.users]
    return [chain, *(_chains(graph, next(iter(node.users)), chain) if len(node.users) == 1 else [])]


def _apply(chain: tuple[fx.Node, ...], tensor: Any) -> Any:
    for node in chain:
        tensor = node.target(tensor, *node.args[1:], **node.kwargs)
    return tensor


def _share_equal_weights(graph: Graph) -> None:
    """Libraries quantize a tied weight once for each module that holds it."""
    graph.remove_unused()
    candidates: dict[object, list[fx.Node]] = defaultdict(list)
    for node in graph.calls(DEQUANTIZE):
        tensors = graph.value(node.args[:4])
        sample = tensors[0][:: len(tensors[0]) // 64 + 1].numpy().tobytes()
        alike = candidates[sample, repr(node.args[4:])]
        twin = next(
            (other for other in alike if all(map(_equal, graph.value(other.args[:4]), tensors))), None
        )
        if twin is None:
            alike.append(node)
        else:
            graph.replace(node, twin)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a is b or (a.shape == b.shape and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b))))
