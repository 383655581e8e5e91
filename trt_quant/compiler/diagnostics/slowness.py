"""Finds out whether a quantized engine is no faster than FP16, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import fx

from trt_quant.common.text import abridged
from trt_quant.compiler.diagnostics.context import DiagnosticContext
from trt_quant.compiler.diagnostics.launches import Launch
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import fake_of
from trt_quant.ir.operators import ACTIVATIONS, ARITHMETIC, MOVES, operator_of
from trt_quant.report.kernels import Cost
from trt_quant.report.layer import Advice
from trt_quant.report.text import group_advice
from trt_quant.targets.cost import LAUNCH_MS, cached_bytes, estimate_ms
from trt_quant.upstream.kernel_list import FLOAT_TYPES, PACKED_TYPES, KernelOperand, ListedKernel

TO_16_BITS = "Compile with enabled_precisions={torch.float16}, or with torch.bfloat16 there."

# What a float convolution or matmul does in its own kernel, or what only quantizing needs.
_FUSED_OR_GONE = MOVES | ARITHMETIC | ACTIVATIONS | {"neg", "abs", "round", "amax", "amin", "where", "eq"}


def explain_loss(context: DiagnosticContext, advice: Sequence[Advice], loss_ms: float) -> str:
    """Return the cause of a loss against FP16, and what to do. Only a cause as large as the loss is named."""
    if context.is_all_fp32:
        return f"What is not quantized is computed and stored in FP32. {TO_16_BITS}"
    # A quantized skip saves bytes, but none of the kernels whose time its advice has.
    for entry, _, ms, names in group_advice(one for one in advice if one.kind != "float_skip")[:1]:
        if ms > loss_ms:
            return f"{abridged(names)}: {entry.problem} {entry.change}"
    launches = context.launches
    between = [launches.estimate_ms(launch) for launch in launches.all if not launch.multiply_adds]
    return (
        f"The layers save less at these shapes than quantizing adds between them, where {len(between)} "
        f"kernels take {sum(between):.3g} ms: a quantized layer fuses less than a float one. Keep FP16, or "
        "let the recipe 'auto' find the layers that gain, on data of these shapes."
    )


def no_faster_than_fp16(context: DiagnosticContext, fp16_cost: Cost | None) -> float | None:
    """Return FP16's estimated time, if the model is quantized and its engines are no faster."""
    cost = context.launches.cost
    if cost is None or not (context.has_packed_weights or context.flow.layers):
        return None
    if fp16_cost is None:
        times = _times_in_fp16(context)
        fp16_ms, count = sum(times), len(times)
    else:
        fp16_ms, count = fp16_cost.estimated_ms, fp16_cost.launches
    # A model that is nearly all launches is too small for any format to matter.
    matters = fp16_ms - count * LAUNCH_MS > LAUNCH_MS
    return fp16_ms if matters and cost.estimated_ms >= fp16_ms * (1 - 1e-9) else None


def _times_in_fp16(context: DiagnosticContext) -> list[float]:
    """Estimate the time of each kernel of the FP16 engine, from the quantized one's."""
    gpu = context.launches.gpu
    # Without its dequantize, a weight comes from memory and not from the cache.
    launches = [launch for launch in context.launches.all if launch.kernel.kind != "dequantize"]
    kernels = [_in_fp16(launch.kernel) for launch in launches]
    cached = cached_bytes(gpu, [kernel.traffic for kernel in kernels])
    return [
        estimate_ms(gpu, kernel.bytes_moved, launch.multiply_adds, cached=own)
        for launch, kernel, own in zip(launches, kernels, cached, strict=True)
        if not _only_quantizing_needs(context, launch)
    ]


def _in_fp16(kernel: ListedKernel) -> ListedKernel:
    def halved(operands: Sequence[KernelOperand]) -> tuple[KernelOperand, ...]:
        return tuple(
            one._replace(type="float16") if one.type in (*PACKED_TYPES, *FLOAT_TYPES) else one
            for one in operands
        )

    return dataclasses.replace(
        kernel,
        inputs=halved(kernel.inputs),
        constants=halved(kernel.constants),
        outputs=halved(kernel.outputs),
    )


def _only_quantizing_needs(context: DiagnosticContext, launch: Launch) -> bool:
    """Whether the FP16 engine would have no such kernel."""
    if launch.layers or not launch.nodes:
        return False

    def is_quantization(node: fx.Node) -> bool:
        return node.target is DEQUANTIZE or context.is_quantizer(node)

    def is_epilogue(node: fx.Node) -> bool:
        name = operator_of(node)
        return node in context.decisions or name in _FUSED_OR_GONE or "batch_norm" in name

    # Attention needs its heads laid out in any format, and a gate has two inputs.
    is_layout = any(operator_of(node) == "permute" for node in launch.nodes)
    is_gate = any(
        operator_of(node) == "mul" and len(context.flow.activations(node)) > 1 and not _is_scaling(node)
        for node in launch.nodes
    )
    return not (is_layout or is_gate) and all(
        is_quantization(node) or is_epilogue(node) for node in launch.nodes
    )


def _is_scaling(product: fx.Node) -> bool:
    return len({str(fake_of(operand).shape) for operand in product.all_input_nodes}) > 1
