"""Removes all quantization from a graph. The result is built only to count its kernels, and never run."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.folding import fold_constants
from trt_quant.ir.graph import Graph, fake_of, module_path
from trt_quant.ir.operators import aten, kind_of
from trt_quant.ir.quantizer import quantizers

_LARGEST = torch.finfo(torch.float16).max


def dequantize_all(graph: Graph) -> None:
    """Remove all quantization from the graph, pre-scales included, and turn an FP32 model to FP16."""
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
    layers = [node for node in graph.calls() if kind_of(node.target)]
    if all(fake_of(node).dtype.itemsize > 2 for node in layers):
        _to_half(graph)


def _before_smoothing(graph: Graph, values: Any, module: str) -> fx.Node:
    """Return a layer's input before SmoothQuant's or AWQ's constant multiplies it."""
    is_own = bool(module) and f"{module_path(values)}.".startswith(f"{module}.")
    is_scaling = is_own and values.target is aten.mul.Tensor and graph.is_constant(values.args[1])
    return values.args[0] if is_scaling else values


def _to_half(graph: Graph) -> None:
    def clamped(item: Any) -> Any:
        return max(min(item, _LARGEST), -_LARGEST) if type(item) is float and math.isfinite(item) else item

    graph.retype(graph.fx.nodes, torch.float32, torch.float16)
    for node in graph.calls():
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), clamped)
