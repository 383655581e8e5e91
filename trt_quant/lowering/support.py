"""Which calls can be part of an engine. A stock converter accepts some that it gets wrong or fails on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from trt_quant.lowering.graph import aten, fake_of, named_arguments
from trt_quant.lowering.layers.attention import fits_attention_layer
from trt_quant.lowering.pooling import is_uneven_adaptive_pool
from trt_quant.upstream import registry

_ENGINE_TYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
)


def why_not_convertible(node: fx.Node, settings: Any) -> str | None:
    """None if the node can be part of an engine."""
    if registry.is_excluded(node, settings):
        return "torch_executed_ops names it"
    converter = registry.find_converter(node, settings)
    if converter is None:
        return "Torch-TensorRT has no converter for this call"
    if converter.requires_output_allocator:
        return "the shape of its result depends on the data"
    if str(node.target).startswith("trt_quant.dequantize"):
        return None
    for fake in pytree.tree_leaves(fake_of([node, *node.all_input_nodes])):
        is_image = isinstance(fake, Tensor) and fake.dtype == torch.uint8 and _casts_an_input(node)
        if isinstance(fake, Tensor) and fake.dtype not in _ENGINE_TYPES and not is_image:
            return f"TensorRT does not compute in {fake.dtype}"
    return _known_fault(node)


def _casts_an_input(node: fx.Node) -> bool:
    return (
        node.target is aten._to_copy.default
        and fake_of(node).is_floating_point()
        and node.args[0].op == "placeholder"
    )


def _known_fault(node: fx.Node) -> str | None:
    if is_uneven_adaptive_pool(node):
        return "Torch-TensorRT's adaptive pooling is inexact where the sizes may not divide"
    if _resizes_unevenly(node):
        return "TensorRT samples by the ratio of the sizes, which may differ from this scale factor"
    if node.target is aten.slice_scatter.default:
        arguments = named_arguments(node)
        is_fixed = isinstance(fake_of(node).shape[arguments["dim"]], int)
        if not is_fixed or any(isinstance(arguments[bound], fx.Node) for bound in ("start", "end", "step")):
            return "Torch-TensorRT's slice_scatter takes fixed bounds only"
    if node.target is aten.scaled_dot_product_attention.default:
        return None if fits_attention_layer(node) else "TensorRT's attention layer does not take these shapes"
    return None


def _resizes_unevenly(node: fx.Node) -> bool:
    if not str(node.target).startswith("aten.upsample_"):
        return False
    arguments = named_arguments(node)
    factors = arguments.get("scale_factors")
    if not factors or arguments.get("align_corners"):
        return False
    sizes = fake_of(node.args[0]).shape[2:]
    return any(
        factor * (size if isinstance(size, int) else 1) % 1
        for size, factor in zip(sizes, factors, strict=True)
    )
