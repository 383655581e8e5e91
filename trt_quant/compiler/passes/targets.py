"""Checks the graph against the types and operators that the target GPUs lack.

The builder's own error would name no layer. On Turing (sm75), TensorRT-RTX may even accept such a network,
and the plan then fails to run.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from trt_quant.common.quiet import warn
from trt_quant.errors import MissingFormatError
from trt_quant.ir.graph import Graph, fake_of, module_name, named_arguments
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import LOWERED_MATMULS, aten
from trt_quant.ir.quantizer import Quantizer
from trt_quant.ir.weights import read_weight
from trt_quant.report.reasons import Cause, Reason
from trt_quant.targets import capabilities
from trt_quant.targets.toolchain import Toolchain

_MATMULS = (*LOWERED_MATMULS, aten.linear.default, aten.mv.default, aten.dot.default)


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


def missing_on_turing(node: fx.Node, toolchain: Toolchain) -> Reason | None:
    """Return what the call needs that the oldest target lacks. PyTorch runs such a call."""
    if not _targets_turing(toolchain):
        return None
    is_fp32 = getattr(fake_of(node), "dtype", None) == torch.float32
    if is_fp32 and node.target in (*_MATMULS, aten.scaled_dot_product_attention.default):
        return Cause.NOT_ON_TURING(what="FP32 matmul")
    is_3d = node.target is aten.convolution.default and fake_of(node).dim() == 5
    if is_3d and (is_fp32 or not named_arguments(node)["transposed"]):
        return Cause.NOT_ON_TURING(what="3-D convolution")
    return None


def check_linear_layers(graph: Graph, toolchain: Toolchain) -> None:
    """Refuse linear layers that Turing can't run, since little would be left for the engine."""
    if not _targets_turing(toolchain):
        return
    layers = [(n, found) for n in graph.calls() if (found := marks(n).decision) and found.kind == "linear"]
    for node, _ in layers:
        if reason := missing_on_turing(node, toolchain):
            raise MissingFormatError(
                str(reason),
                where=module_name(node),
                remedy="Use an FP16 model whose activations have no zero point, or target sm80 or later.",
            )
    if node := next((node for node, decision in layers if decision.mode == "weight_only"), None):
        warn(
            f"{module_name(node)}: NVIDIA documents TensorRT-RTX's weight-only matmuls from sm86 on. "
            "On sm75, check the plan with verify() before you rely on it."
        )


def _targets_turing(toolchain: Toolchain) -> bool:
    return toolchain.rtx and toolchain.oldest == 75
