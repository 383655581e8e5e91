"""Changes the chosen calls from FP32 to a 16-bit type, and casts the values that pass between the two."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from trt_quant.common.tensors import HALF_TYPES
from trt_quant.compiler.passes.autocast.choosing import BATCH_NORM, choose_calls, is_layer
from trt_quant.compiler.passes.layers.eager_attention import level_swamped_rows
from trt_quant.compiler.passes.normalizing.decompositions import narrow_mask
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import Graph, fake_of, named_arguments, set_argument
from trt_quant.ir.operators import aten, kind_of
from trt_quant.ir.quantizer import Quantizer, add_quantizer
from trt_quant.ir.tracing import inline


def is_in_fp32(graph: Graph) -> bool:
    """Whether no layer has 16 bits. What a 16-bit model computes in FP32, it does on purpose."""
    return not any(_type_of(node) in HALF_TYPES for node in graph.calls() if is_layer(node))


def autocast(graph: Graph, dtype: torch.dtype, keeps_interface: bool = True) -> None:
    """Compute an FP32 model in `dtype`. With `keeps_interface`, its inputs and outputs stay FP32."""
    if not is_in_fp32(graph):
        return
    inputs = [] if keeps_interface else graph.fx.find_nodes(op="placeholder")
    narrow = choose_calls(graph, dtype, [node for node in inputs if _type_of(node) == torch.float32])
    narrowed = {node for node in narrow if _type_of(node) == torch.float32}
    # One cast for all readers, so that a tied weight stays one constant.
    cast = functools.cache(graph.cast)

    def as_narrow(node: fx.Node) -> fx.Node:
        return cast(node, dtype) if _type_of(node) == torch.float32 else node

    def as_it_was(node: fx.Node) -> fx.Node:
        return cast(node, torch.float32) if node in narrowed else node

    for node in list(graph.fx.nodes):
        if node._erased or node.target is aten.sym_size.int or (node.op == "output" and not keeps_interface):
            continue
        with graph.before(node):
            if node not in narrow:
                node.args, node.kwargs = map_arg((node.args, node.kwargs), as_it_was)
                continue
            if quantizer := Quantizer.of(graph, node):
                node.args = (node.args[0], *map_arg(node.args[1:], as_it_was))
                narrowed.add(_narrow_quantizer(quantizer, dtype))
                continue
            if node.target is BATCH_NORM:
                # Its converter folds the statistics in FP32.
                node.args = (as_narrow(node.args[0]), *map_arg(node.args[1:], as_it_was))
            elif node.target is not DEQUANTIZE:
                if kind_of(node.target) == "attention":
                    _narrow_its_mask(graph, node, dtype)
                node.args, node.kwargs = map_arg((node.args, node.kwargs), as_narrow)
            graph.retype([node], torch.float32, dtype)
    graph.remove_unused()


def _narrow_quantizer(quantizer: Quantizer, dtype: torch.dtype) -> fx.Node:
    """Let it give `dtype`. An FP32 input is not cast first, which would round it twice."""
    graph, node = quantizer.graph, quantizer.node
    if quantizer.is_adopted and _type_of(quantizer.input) == dtype:
        graph.retype([node], torch.float32, dtype)
        return node
    new = add_quantizer(
        graph, quantizer.input, quantizer.scale(), quantizer.zero_point, quantizer.format, dtype
    )
    graph.replace(node, new)
    return new


def _narrow_its_mask(graph: Graph, attention: Any, dtype: torch.dtype) -> None:
    mask = named_arguments(attention)["attn_mask"]
    if _type_of(mask) == torch.float32:
        query = attention.args[0]
        if dtype == torch.float16:
            query, mask = level_swamped_rows(graph, query, mask)
        set_argument(attention, "query", query)
        set_argument(attention, "attn_mask", inline(graph, narrow_mask, mask, dtype))


def _type_of(node: Any) -> torch.dtype | None:
    return getattr(fake_of(node), "dtype", None)
