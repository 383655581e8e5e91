"""Turns attention that is written as matmuls and a softmax into one call, which gets the fused kernel.

    softmax(q @ k.T * s + mask) @ v  ->  scaled_dot_product_attention(q, k, v, mask, scale=s)

The builder finds the plain form by itself, and then needs no kernel to scale the query. So this is done only
where it fails to: if the three operands are quantized, or if the scores of 16-bit operands are in FP32.

Between the matmuls there may be constant factors, masks, casts, and reshapes of the leading axes. Any other
call, such as a soft cap or a quantizer, or any other reader of the scores or the weights, prevents it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.compiler.convertibility import why_not_convertible
from trt_quant.compiler.passes.layers.operands import is_movement
from trt_quant.compiler.passes.normalizing.decompositions import narrow_mask
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.custom_ops import UPDATE_CACHE
from trt_quant.ir.dataflow import tensor_users
from trt_quant.ir.graph import Graph, constant_of, fake_of
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import aten, operator_of, swamping_fill
from trt_quant.ir.quantizer import Quantizer
from trt_quant.ir.tracing import inline
from trt_quant.upstream.registry import is_excluded

_MATMULS = (aten.matmul.default, aten.bmm.default)
# A fill value at most this gives a weight of exactly 0, as adding it to the score does.
_HIDING = -1e4
_LARGEST_HEAD = 256


@dataclass
class _Mask:
    """A tensor that is added to the scores or, with `keeps`, one that says which of them to hide.

    Attributes:
        call: Where it is applied.
        factor: What the scores are multiplied by afterwards.
        keeps: Whether true means that the score is kept.
    """

    call: fx.Node
    values: fx.Node
    factor: float
    keeps: bool | None = None


@dataclass
class _Match:
    first: Any
    second: Any
    softmax: fx.Node
    scale: float
    masks: list[_Mask]

    @property
    def value(self) -> fx.Node:
        return self.second.args[1]


def fuse_attention(graph: Graph, settings: Any, in_fp32: bool) -> None:
    """Rewrite each such attention. The fused kernel has 16 bits, so an FP32 one is left unless `in_fp32`."""
    if any(graph.calls(UPDATE_CACHE)):
        return  # `share_cached_heads` has the form for a cache.
    for softmax in graph.calls(aten._softmax.default):
        match = _match(softmax)
        if not match or not _is_the_models(match, settings) or not _gains(graph, match, in_fp32):
            continue
        with graph.before(match.second):
            layer, result = _attend(graph, match)
        if why_not_convertible(layer, settings) is None:
            graph.replace(match.second, result)
    graph.remove_unused()


def _match(softmax: Any) -> _Match | None:
    if fake_of(softmax).dim() < 3 or softmax.args[1] not in (-1, fake_of(softmax).dim() - 1):
        return None
    weights = softmax
    while len(users := tensor_users(weights)) == 1 and _only_converts(users[0]):
        weights = users[0]
    if len(users) != 1 or users[0].target not in _MATMULS or users[0].args[1] is weights:
        return None
    node, scale, masks = softmax.args[0], 1.0, list[_Mask]()
    while len(tensor_users(node)) == 1:
        if node.target in _MATMULS:
            return _Match(node, users[0], softmax, scale, masks[::-1])
        if _only_converts(node):
            node = node.args[0]
        elif (factor := _factor(node)) is not None:
            node, scale = node.args[0], scale * factor
        elif masked := _unmasked(node, scale):
            node = masked[0]
            masks.append(masked[1])
        else:
            break
    return None


def _is_the_models(match: _Match, settings: Any) -> bool:
    """Whether the model wrote it, and the user leaves it to us. What we decomposed, we did for a reason."""
    is_written = any(probe.kind == "matmul" for probe in marks(match.second).probes)
    calls = (match.first, match.softmax, match.second)
    return is_written and not any(is_excluded(call, settings) for call in calls)


def _only_converts(node: Any) -> bool:
    """Whether it is a cast, or a view that keeps each matrix as it is."""
    if node.target is aten._to_copy.default:
        return bool(fake_of(node).is_floating_point() and fake_of(node.args[0]).is_floating_point())
    if node.target not in (aten.reshape.default, aten.expand.default, aten.permute.default):
        return False
    before, after = _shape(node.args[0]), _shape(node)
    if node.target is aten.permute.default:
        return list(node.args[1]) == list(range(len(after)))
    return before == after if node.target is aten.expand.default else before[-2:] == after[-2:]


def _factor(node: Any) -> float | None:
    """Return the positive number that the call multiplies its first argument by, if that is all it does."""
    if operator_of(node) not in ("mul", "div") or node.kwargs or not isinstance(node.args[0], fx.Node):
        return None
    number = constant_of(node.args[1])
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    if fake_of(node).dtype != getattr(fake_of(node.args[0]), "dtype", None):
        return None
    return number if operator_of(node) == "mul" else 1 / number


def _unmasked(node: Any, factor: float) -> tuple[fx.Node, _Mask] | None:
    """Return the scores before the call, and the mask that it applies."""
    if node.target is aten.add.Tensor and not node.kwargs and all(isinstance(n, fx.Node) for n in node.args):
        for scores, other in (node.args, node.args[::-1]):
            if _are_scores(scores, node) and isinstance(fake_of(other), Tensor):
                return scores, _Mask(node, other, factor)
    if node.target is aten.where.self:
        condition, *choices = node.args
        for keeps, (scores, other) in ((True, choices), (False, choices[::-1])):
            fill = constant_of(other)
            if isinstance(fill, int | float) and fill * factor <= _HIDING and _are_scores(scores, node):
                return scores, _Mask(node, condition, factor, keeps)
    return None


def _are_scores(node: Any, masked: fx.Node) -> bool:
    """Whether it has the shape of the masked scores, and comes from a matmul."""
    if not isinstance(fake_of(node), Tensor) or _shape(node) != _shape(masked):
        return False
    while _only_converts(node) or _factor(node) is not None:
        node = node.args[0]
    return node.target in _MATMULS or _unmasked(node, 1.0) is not None


def _gains(graph: Graph, match: _Match, in_fp32: bool) -> bool:
    """Whether the kernel takes these operands, and the builder would not find it."""
    query, key, value = operands = (*match.first.args, match.value)
    origins = [_steps(one)[-1] for one in operands]
    dtype, size = fake_of(origins[2]).dtype, fake_of(query).shape[-1]
    if any(one.dim() not in (3, 4) for one in fake_of(operands)):
        return False
    if any(fake_of(one).dtype != dtype for one in origins) or not (in_fp32 or dtype.itemsize == 2):
        return False
    if _shape(query)[:-2] != _shape(key)[:-2] or _shape(value)[:-2] != _shape(match.second.args[0])[:-2]:
        return False
    if not isinstance(size, int) or _shape(value)[-1] != str(size) or size % 8 or size > _LARGEST_HEAD:
        return False
    if any(graph.is_constant(one) or one.target is DEQUANTIZE for one in origins):
        return False
    # With only some operands quantized, a matmul of its own may be native.
    quantized = sum(Quantizer.of(graph, origin) is not None for origin in origins)
    return quantized == 3 or (quantized == 0 and fake_of(match.first).dtype != dtype)


def _attend(graph: Graph, match: _Match) -> tuple[fx.Node, fx.Node]:
    """Add the attention. Return it, and what takes the place of the second matmul."""
    (query, query_factor), (key, key_factor) = (_unscaled(graph, one) for one in match.first.args)
    value, value_factor = _unscaled(graph, match.value)
    key, scale = _transposed(graph, key), match.scale * query_factor * key_factor
    # The batch and the heads, which a bmm has as one axis.
    shaped = [query, *(mask.call for mask in match.masks), match.softmax, value]
    model = next((n for n in shaped if fake_of(n).dim() == 4 and isinstance(fake_of(n).shape[1], int)), None)
    leading = [-1, 1] if model is None else _sizes(graph, match, model)[:2]

    def with_heads(node: fx.Node) -> fx.Node:
        if model is not None and _shape(node)[:-2] == _shape(model)[:2]:
            return node
        return graph.reshape(node, [*leading, *graph.sizes(node)[-2:]])

    query, key, value = map(with_heads, (query, key, value))
    total = None
    for mask in match.masks:
        values = mask.values
        if model is None or _shape(mask.call)[:-2] != _shape(model)[:2]:
            if any(size != "1" for size in _shape(values)[:-2]):
                sizes = _sizes(graph, match, mask.call)
                values = with_heads(graph.call(aten.expand.default, values, sizes))
            elif fake_of(values).dim() > 2:
                values = graph.reshape(values, graph.sizes(values)[-2:])
        dtype = fake_of(mask.call).dtype
        total = inline(graph, _with_mask, total, values, mask.factor, mask.keeps, dtype)
    if total is not None:
        query, total = level_swamped_rows(graph, query, inline(graph, _finite, total))
        total = inline(graph, narrow_mask, total, fake_of(query).dtype)
    layer = graph.call(aten.scaled_dot_product_attention.default, query, key, value, total, scale=scale)
    result = graph.cast(layer, fake_of(match.second).dtype)
    if value_factor != 1:
        result = graph.call(aten.mul.Tensor, result, value_factor)
    if _shape(result) != _shape(match.second):
        result = graph.reshape(result, [*graph.sizes(match.value)[:-2], *graph.sizes(result)[-2:]])
    return layer, result


def _sizes(graph: Graph, match: _Match, node: fx.Node) -> list[Any]:
    """Return the node's sizes, read from values that outlive the rewrite where they have them."""
    lasting = (*match.first.args, match.value, *(mask.values for mask in match.masks))
    known = {
        name: size
        for one in reversed((*lasting, node))
        for name, size in zip(_shape(one), graph.sizes(one), strict=True)
    }
    return [known[name] for name in _shape(node)]


def _with_mask(
    total: Tensor | None, values: Tensor, factor: float, keeps: bool | None, dtype: torch.dtype
) -> Tensor:
    if keeps is None:
        values = values.to(dtype) if factor == 1 else values.to(dtype) * factor
        return values if total is None else total + values
    kept, hidden = torch.zeros((), dtype=dtype) if total is None else total, torch.finfo(dtype).min
    return torch.where(values, kept, hidden) if keeps else torch.where(values, hidden, kept)


def _finite(mask: Tensor) -> Tensor:
    return torch.atleast_2d(mask.clamp(min=torch.finfo(mask.dtype).min))


def level_swamped_rows(graph: Graph, query: fx.Node, mask: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Return a query and an additive mask with which a row of nothing but fill values has equal weights.

    Left padding makes such rows. The model's sum loses their scores, but the kernel's wider one would not.
    """
    is_swamped = inline(graph, _is_swamped, mask)
    if graph.is_constant(is_swamped) and not graph.value(is_swamped).any():
        return query, mask
    *steps, origin = _steps(query)
    quantizer = Quantizer.of(graph, origin)
    if quantizer and quantizer.format.is_per_tensor and all(map(is_movement, steps)):
        # The quantizer must stay next to the layer.
        values = _viewed(graph, quantizer.input, steps)
        query = quantizer.again(inline(graph, _zeroed, values, is_swamped)).node
    else:
        query = inline(graph, _zeroed, query, is_swamped)
    return query, inline(graph, _zeroed, mask, is_swamped)


def _is_swamped(mask: Tensor) -> Tensor:
    largest = mask.amax(-1, keepdim=True)
    return (largest <= swamping_fill(mask.dtype)) & (largest > -torch.inf)


def _zeroed(values: Tensor, rows: Tensor) -> Tensor:
    return torch.where(rows, 0, values)


def _steps(node: Any) -> list[Any]:
    """Return the operand, and each value before it across views, constant factors and casts to FP32."""
    steps = [node]
    while is_movement(node) or _factor(node) is not None or _is_upcast(node):
        steps.append(node := node.args[0])
    return steps


def _is_upcast(node: Any) -> bool:
    is_cast = node.target is aten._to_copy.default and _only_converts(node)
    return is_cast and fake_of(node).element_size() > fake_of(node.args[0]).element_size()


def _unscaled(graph: Graph, node: fx.Node) -> tuple[fx.Node, float]:
    """Return the operand without those factors and casts, and the product of the factors."""
    *steps, origin = _steps(node)
    while steps and is_movement(steps[-1]):
        origin = steps.pop()
    return _viewed(graph, origin, steps), math.prod(_factor(step) or 1.0 for step in steps)


def _viewed(graph: Graph, values: fx.Node, steps: list[Any]) -> fx.Node:
    for view in filter(is_movement, reversed(steps)):
        values = graph.call(view.target, values, *view.args[1:], **view.kwargs)
    return values


def _transposed(graph: Graph, node: Any) -> fx.Node:
    """Swap the last two axes, by changing the permutation that made the node if there is one."""
    order = list(range(fake_of(node).dim()))
    if node.target is aten.permute.default:
        node, order = node.args[0], [axis % len(order) for axis in node.args[1]]
    order[-2:] = order[-1], order[-2]
    return node if order == sorted(order) else graph.call(aten.permute.default, node, order)


def _shape(node: Any) -> list[str]:
    return [str(size) for size in fake_of(node).shape]
