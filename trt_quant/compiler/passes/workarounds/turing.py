"""What TensorRT-RTX lacks on Turing (sm75). Its builder may accept these, and the plan then fails to run."""

from __future__ import annotations

import warnings

import torch
from torch import fx

from trt_quant.errors import MissingFormatError, TrtQuantWarning
from trt_quant.ir.graph import Graph, fake_of, module_name, named_arguments
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import LOWERED_MATMULS, aten
from trt_quant.report.reasons import Cause, Reason
from trt_quant.targets.toolchain import Toolchain

_MATMULS = (*LOWERED_MATMULS, aten.linear.default, aten.mv.default, aten.dot.default)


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
        warnings.warn(
            f"{module_name(node)}: NVIDIA documents TensorRT-RTX's weight-only matmuls from sm86 on. "
            "On sm75, check the plan with verify() before you rely on it.",
            TrtQuantWarning,
            stacklevel=2,
        )


def _targets_turing(toolchain: Toolchain) -> bool:
    return toolchain.rtx and toolchain.oldest == 75
