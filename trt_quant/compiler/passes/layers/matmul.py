"""Places the Q/DQ of matmuls that are not linear layers with a packed matrix."""

from __future__ import annotations

from torch import fx

from trt_quant.compiler.passes.layers.operands import LayerContext, Operand
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.folding import plain_matmul_operands
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.marks import mark
from trt_quant.ir.operators import LOWERED_MATMULS, aten
from trt_quant.ir.weights import add_weight, read_weight, rearranged
from trt_quant.report.reasons import Cause, Verdict


def turn_into_linear_layers(graph: Graph) -> None:
    """Rewrite ``x @ w`` with a packed ``w`` to ``linear(x, w.T)``, transposing at compile time."""
    transposes: dict[fx.Node, fx.Node] = {}
    for node in graph.calls(*LOWERED_MATMULS):
        operands = plain_matmul_operands(node)
        if operands is None or operands[1].target is not DEQUANTIZE or fake_of(operands[1]).dim() != 2:
            continue
        values, weight, bias = operands
        with graph.before(node):
            if weight not in transposes:
                transposed = rearranged(read_weight(graph, weight), lambda tensor: tensor.t())  # type: ignore[arg-type]
                if transposed is None:
                    continue
                transposes[weight] = add_weight(graph, transposed)
            graph.replace(node, graph.call(aten.linear.default, values, transposes[weight], bias))


def arrange_matmul(context: LayerContext, node: fx.Node) -> None:
    positions = (1, 2) if node.target is aten.addmm.default else (0, 1)
    first, second = (context.operand(node.args[position]) for position in positions)
    verdict = arrange_operands(context, node, positions, first, second)
    context.record(
        node, "matmul", verdict, (first, second), (*fake_of(node).shape, fake_of(first.node).shape[-1])
    )


def arrange_operands(
    context: LayerContext, node: fx.Node, positions: tuple[int, int], first: Operand, second: Operand
) -> Verdict:
    mode, reason = context.judge("matmul", first, second)
    if mode == "native" and second.weight is not None:
        mode, reason = "emulated", Cause.WEIGHT_NOT_A_MATRIX()
    if mode == "float":
        return Verdict(mode, reason)
    for position, operand in zip(positions, (first, second), strict=True):
        node.update_arg(
            position, context.adjacent(operand) if mode == "native" else context.in_float(operand)
        )
    if mode == "native" and node.target is not aten.addmm.default:
        mark(node, direct=True)
    return Verdict(mode, reason)
