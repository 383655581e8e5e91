"""Checks that the targets have the graph's types. The builder's own error would name no layer."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from trt_quant.errors import MissingFormatError
from trt_quant.ir.graph import Graph, fake_of, module_name
from trt_quant.ir.quantizer import Quantizer
from trt_quant.ir.weights import read_weight
from trt_quant.targets import capabilities
from trt_quant.targets.toolchain import Toolchain


def settle_targets(graph: Graph, toolchain: Toolchain, *, candidates: bool) -> Toolchain:
    """Drop the candidate targets that lack one of the model's formats, or refuse a chosen one that does."""
    needs: dict[str, fx.Node] = {}
    kernels = set()
    for node in graph.calls():
        quantizer = Quantizer.of(graph, node)
        origin = read_weight(graph, node) or quantizer
        # Integer activations need no type: they can be fake-quantized in float.
        if origin is not None and not (quantizer and quantizer.format.element.is_integer):
            needs.setdefault(origin.format.family, node)
        if quantizer and quantizer.format.is_microscaled:
            kernels.add(quantizer.format.family)
        if getattr(fake_of(node), "dtype", None) == torch.bfloat16:
            needs.setdefault("bfloat16", node)
    architectures = toolchain.architectures
    if candidates:
        first = [k.first_architecture for k in capabilities.KERNELS if k.family in kernels]
        oldest = max([0, *first, *(capabilities.FIRST_ARCHITECTURE[family] for family in needs)])
        architectures = tuple(architecture for architecture in architectures if architecture >= oldest)
    for family, node in needs.items():
        if not capabilities.has_type(family, min(architectures), toolchain.rtx):
            first_with_it = capabilities.first_target_with(family, toolchain)
            raise MissingFormatError(
                f"sm{min(architectures)} has no {family.upper()}",
                where=module_name(node),
                remedy=f"Target sm{first_with_it} or later, or use a format that it has: "
                + ", ".join(capabilities.types_of(min(architectures), toolchain.rtx)).upper()
                + ".",
            )
    return dataclasses.replace(toolchain, architectures=architectures)
