"""Removes all quantization from a graph. The result is built only to count its kernels, and never run."""

from __future__ import annotations

from typing import Any

from torch import fx

from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.folding import fold_constants
from trt_quant.ir.graph import Graph, module_path
from trt_quant.ir.operators import aten
from trt_quant.ir.quantizer import quantizers


def dequantize_all(graph: Graph) -> None:
    """Remove all quantization from the graph, pre-scales included."""
    for quantizer in reversed(quantizers(graph)):
        with graph.before(quantizer.node):
            graph.replace(quantizer.node, graph.cast(quantizer.input, quantizer.dtype))
    for node in graph.calls(aten.linear.default):
        if node.args[1].target is DEQUANTIZE:
            node.update_arg(0, _before_smoothing(graph, node.args[0], module_path(node)))
    for node in graph.calls(DEQUANTIZE):
        with graph.before(node):
            graph.replace(node, graph.constant(DEQUANTIZE(*graph.value(node.args))))
    fold_constants(graph)


def _before_smoothing(graph: Graph, values: Any, module: str) -> fx.Node:
    """Return a layer's input before SmoothQuant's or AWQ's constant multiplies it."""
    is_own = bool(module) and f"{module_path(values)}.".startswith(f"{module}.")
    is_scaling = is_own and values.target is aten.mul.Tensor and graph.is_constant(values.args[1])
    return values.args[0] if is_scaling else values
