"""Collects the report from the lowered graph, and warns if the engine is no faster than FP16."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged
from trt_quant.compiler.diagnostics.context import DiagnosticContext
from trt_quant.compiler.diagnostics.launches import Launch, Launches, total
from trt_quant.compiler.partition import Partition
from trt_quant.errors import TrtQuantError
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import Graph, fake_of, module_path
from trt_quant.ir.marks import Decision, Precision
from trt_quant.ir.operators import ACTIVATIONS, ARITHMETIC, MOVES, operator_of
from trt_quant.report import Fallback, LayerReport
from trt_quant.report.kernels import Cost
from trt_quant.report.layer import Advice, Omission
from trt_quant.report.memory import Memory
from trt_quant.report.report import Report
from trt_quant.report.text import group_advice
from trt_quant.runtime.program import Block
from trt_quant.targets.cost import LAUNCH_MS, estimate_ms
from trt_quant.upstream.kernel_list import FLOAT_TYPES, PACKED_TYPES, KernelOperand, ListedKernel

_NAMES_IN_A_MESSAGE = 8

# What a float convolution or matmul does in its own kernel, or what only quantizing needs.
_FUSED_OR_GONE = MOVES | ARITHMETIC | ACTIVATIONS | {"neg", "abs", "round", "amax", "amin", "where", "eq"}


def as_row(decision: Decision, precision: str | None) -> LayerReport:
    """Convert a decision to a row of the report."""
    return LayerReport(
        name=decision.module,
        kind=decision.kind,
        mode=decision.mode,
        reason=str(decision.reason) if decision.reason else None,
        input_format=_describe(decision.input) if decision.input else None,
        weight_format=_describe(decision.weight),
        weight_bytes=decision.weight_bytes,
        multiply_adds=decision.multiply_adds,
        weight_sqnr_db=decision.weight_sqnr_db,
        precision=precision,
        softmax_type=decision.softmax.family if decision.softmax else None,
        input_type=decision.input.name if decision.input else None,
    )


def _describe(operand: Precision) -> str:
    if operand.format is None:
        return operand.name
    text = operand.format.describe(activation=not operand.is_weight)
    return f"{text}, then {operand.requantized.describe()}" if operand.requantized else text


def collect_fallbacks(partition: Partition) -> list[Fallback]:
    return [
        Fallback(module_path(node), str(node.target), str(reason))
        for node, reason in sorted(partition.reasons.items())
        if node.target is not operator.getitem and not hasattr(fake_of(node), "node")
    ]


def weight_bytes(graph: Graph) -> int:
    tensors: dict[object, Tensor] = {(t.data_ptr(), t.nbytes): t for t in graph.constants.values()}
    return sum(tensor.nbytes for tensor in tensors.values())


def memory(graph: Graph, body: Block, launches: Launches) -> Memory:
    """Return one program's memory. `with_memory` adds what a language model needs."""
    in_pytorch = sum(item.nbytes for item in body.constants.values() if isinstance(item, Tensor))
    stored = launches.weight_bytes
    weights = weight_bytes(graph) if stored is None else stored + in_pytorch
    return Memory.of(weights, 0, launches.cost.scratch_bytes if launches.cost else None)


def check(
    context: DiagnosticContext, advice: Sequence[Advice], fp16_cost: Cost | None, *, require_native: bool
) -> None:
    """Give one warning for emulated layers, a slow decoding step, and an engine that is no faster than FP16.

    With `require_native`, raise for emulated layers, and for quantized ones that are left to PyTorch.
    """
    missed = [
        layer
        for decisions in context.decisions.values()
        for layer in decisions
        if layer.mode == "emulated" or (require_native and layer.mode == "torch" and layer.weight.format)
    ]
    count = f"{len(missed)} layer{'s' * (len(missed) > 1)}"
    if missed and require_native:
        raise TrtQuantError(
            f"{count} can't be native. {_by_reason(missed, None)}",
            remedy="Change the recipe or the target, or leave require_native off to emulate them.",
        )
    sentences = [
        f"{count} emulated: the same numbers, but computed in float. "
        f"{_by_reason(missed, _NAMES_IN_A_MESSAGE)}."
    ] * bool(missed)
    lost = [one for one in advice if context.is_decoding and one.kind == "separate_dequantize"]
    sentences += [
        f"Decoding is slow: each step writes out the weights of {abridged(names)}. {entry.change}"
        for entry, _, _, names in group_advice(lost)
    ]
    if (fp16_ms := no_faster_than_fp16(context, fp16_cost)) and (cost := context.launches.cost):
        sentences.append(
            f"The engine should be no faster than FP16: an estimated {cost.estimated_ms:.3g} ms against "
            f"{fp16_ms:.3g} ms, on the {cost.gpu}. {'' if lost else _first_change(context, advice)}".rstrip()
        )
    if sentences:
        warn(" ".join(sentences))


def _first_change(context: DiagnosticContext, advice: Sequence[Advice]) -> str:
    """Return what to change for speed: the advice with the most estimated time, if there is any."""
    if advice:
        entry, _, _, names = group_advice(advice)[0]
        return f"{abridged(names)}: {entry.problem} {entry.change}"
    if context.flow.layers:
        return "At these shapes, quantizing activations costs more than it saves. Quantize only the weights."
    return "At these shapes the weights are a small part of the work. Keep FP16, unless memory is short."


def _by_reason(layers: Sequence[Decision], most: int | None) -> str:
    causes = []
    for reason in dict.fromkeys(layer.reason for layer in layers):
        names = list(dict.fromkeys(one.module or "(model)" for one in layers if one.reason == reason))
        causes.append(f"{abridged(names, most or len(names))}: {reason}")
    return "; ".join(causes)


def no_faster_than_fp16(context: DiagnosticContext, fp16_cost: Cost | None) -> float | None:
    """Return FP16's estimated time, if the model is quantized and its engines are no faster."""
    launches, cost = context.launches, context.launches.cost
    if cost is None or not (context.has_packed_weights or context.flow.layers):
        return None
    if fp16_cost is None:
        times = [
            _in_fp16_ms(context, launch)
            for launch in launches.all
            if not _only_quantizing_needs(context, launch)
        ]
        fp16_ms, count = sum(times), len(times)
    else:
        fp16_ms, count = fp16_cost.estimated_ms, fp16_cost.launches
    # A model that is nearly all launches is too small for any format to matter.
    matters = fp16_ms - count * LAUNCH_MS > LAUNCH_MS
    return fp16_ms if matters and cost.estimated_ms >= fp16_ms * (1 - 1e-9) else None


def _in_fp16_ms(context: DiagnosticContext, launch: Launch) -> float:
    def halved(operands: Sequence[KernelOperand]) -> tuple[KernelOperand, ...]:
        return tuple(
            one._replace(type="float16") if one.type in (*PACKED_TYPES, *FLOAT_TYPES) else one
            for one in operands
        )

    kernel = launch.kernel
    kernel = dataclasses.replace(
        kernel,
        inputs=halved(kernel.inputs),
        constants=halved(kernel.constants),
        outputs=halved(kernel.outputs),
    )
    cached = launch.cached * _passed_bytes(kernel) / max(_passed_bytes(launch.kernel), 1)
    return estimate_ms(context.launches.gpu, kernel.bytes_moved, launch.multiply_adds, cached=cached)


def _passed_bytes(kernel: ListedKernel) -> int:
    return sum(one.bytes for one in (*kernel.inputs, *kernel.outputs))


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


def join_reports(before: Report, after: Report) -> Report:
    """Return the report of a model that has two programs."""
    summed = (
        "layers",
        "embeddings",
        "fallbacks",
        "kernels",
        "advice",
        "engine_count",
        "plan_bytes",
        "weight_bytes",
    )
    changes: dict[str, Any] = {name: getattr(before, name) + getattr(after, name) for name in summed}
    changes |= {name: _sum(getattr(before, name), getattr(after, name)) for name in ("cost", "fp16_cost")}
    if before.memory and after.memory:
        scratch = total([before.memory.scratch, after.memory.scratch])
        changes["memory"] = Memory.of(before.memory.weights + after.memory.weights, 0, scratch)
    changes["seconds"] = {
        name: before.seconds.get(name, 0) + after.seconds.get(name, 0)
        for name in before.seconds | after.seconds
    }
    changes["unused_quantizers"] = [
        name for name in after.unused_quantizers if name in before.unused_quantizers
    ]
    changes["left_out"] = _left_out(before.left_out, after.left_out)
    return dataclasses.replace(after, **changes)


def _left_out(first: list[Omission], second: list[Omission]) -> list[Omission]:
    """A weight is unused only if neither program uses it."""

    def is_real(one: Omission, others: list[Omission]) -> bool:
        unused = (other.name for other in others if other.kind == "unused_weights")
        return one.kind != "unused_weights" or any(f"{one.name}.".startswith(f"{name}.") for name in unused)

    real = [one for own, others in ((first, second), (second, first)) for one in own if is_real(one, others)]
    return list({(one.name, one.kind): one for one in real}.values())


def _sum(first: Cost | None, second: Cost | None) -> Cost | None:
    if first is None or second is None:
        return None
    summed = ("launches", "bytes_moved", "estimated_ms", "scratch_bytes")
    totals: Any = {name: total([getattr(first, name), getattr(second, name)]) for name in summed}
    return dataclasses.replace(second, **totals)
