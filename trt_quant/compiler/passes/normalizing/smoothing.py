"""Moves a layer's smoothing scales from its weight to its input, so that the weight stays packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.formats.smoothing import LARGEST_SCALE
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.operators import aten, operator_of


def move_smoothing_scales(graph: Graph) -> None:
    """Undo what keeps a layer's input and ``weight`` like the float model's; see `InputQuantizer`.

        linear(x, w * s)           ->  linear(x * s, w)
        linear(qdq(y) / s, w * s)  ->  linear(qdq(y), w)

    The product fuses into the pointwise kernel that writes the input.
    """
    for node in graph.calls(aten.linear.default):
        values, weight = node.args[:2]
        scales = _scales_in(graph, weight, aten.mul.Tensor)
        if scales is None or weight.args[0].target is not DEQUANTIZE:
            continue
        with graph.before(node):
            rounded = _before_division(graph, values, scales)
            node.update_arg(0, rounded or graph.call(aten.mul.Tensor, values, scales))
        node.update_arg(1, weight.args[0])
    graph.remove_unused()


def _scales_in(graph: Graph, node: Any, operator: Any) -> Tensor | None:
    """Return the second operand of such a call, if it is a moderate constant for each channel."""
    if node.target is not operator or not isinstance(node.args[1], fx.Node):
        return None
    scales, result = graph.is_constant(node.args[1]) and graph.value(node.args[1]), fake_of(node)
    if not isinstance(scales, Tensor) or scales.dtype != fake_of(node.args[0]).dtype:
        return None
    is_vector = scales.dim() == 1 and str(scales.shape) == str(result.shape[-1:])
    return scales if is_vector and ((scales >= 1 / LARGEST_SCALE) & (scales <= LARGEST_SCALE)).all() else None


def _before_division(graph: Graph, values: Any, scales: Tensor) -> fx.Node | None:
    """Return the values times the scales, if they were just divided by them. ``Conv1D`` reshapes between."""
    if operator_of(values) in ("view", "reshape"):
        inner = _before_division(graph, values.args[0], scales)
        return inner and graph.call(values.target, inner, *values.args[1:])
    divisor = _scales_in(graph, values, aten.div.Tensor)
    return values.args[0] if divisor is not None and torch.equal(divisor, scales) else None
