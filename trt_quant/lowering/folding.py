"""Evaluates what does not depend on the inputs. Quantizers are never evaluated: see `is_foldable`."""

from __future__ import annotations

import torch
from torch import fx

from trt_quant.lowering.graph import Graph, aten, fake_of, is_foldable, named_arguments

_TRANSPOSES = (
    aten.t.default,
    aten.numpy_T.default,
    aten.transpose.int,
    aten.permute.default,
    aten.mT.default,
)
_MATMULS = (aten.matmul.default, aten.mm.default, aten.addmm.default)


def fold_constants(graph: Graph) -> None:
    for node in graph.calls():
        fake = fake_of(node)
        if isinstance(fake, torch.SymInt) and fake.node.expr.is_Integer:
            graph.replace(node, int(fake.node.expr))
        elif is_foldable(node.target) and all(map(graph.is_constant, node.all_input_nodes)):
            with graph.before(node):
                result = graph.call(node.target, *node.args, **node.kwargs)
            graph.replace(node, result)
    graph.remove_unused()


def absorb_transposes(graph: Graph) -> None:
    """``x @ w.T`` becomes ``linear(x, w)``. Folding the transpose would copy a weight that may be tied."""
    for node in graph.calls(*_MATMULS):
        operands = plain_matmul_operands(node)
        if operands and _is_matrix_transpose(operands[1]) and fake_of(operands[0]).dim() > 1:
            values, transposed, bias = operands
            if not depends_on_inputs(transposed):
                with graph.before(node):
                    linear = graph.add(
                        aten.linear.default, (values, transposed.args[0], bias), {}, fake_of(node)
                    )
                graph.replace(node, linear)
    graph.remove_unused()


def plain_matmul_operands(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """The two operands and the bias, unless it is an ``addmm`` with factors or with a bias for each row."""
    if node.target is not aten.addmm.default:
        return node.args[0], node.args[1], None
    arguments = named_arguments(node)
    if arguments["alpha"] != 1 or arguments["beta"] != 1 or fake_of(arguments["self"]).dim() > 1:
        return None
    return arguments["mat1"], arguments["mat2"], arguments["self"]


def depends_on_inputs(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op == "placeholder":
            return True
        pending += [argument for argument in current.all_input_nodes if argument not in seen]
        seen.update(current.all_input_nodes)
    return False


def _is_matrix_transpose(node: fx.Node) -> bool:
    if node.target not in _TRANSPOSES or fake_of(node).dim() != 2:
        return False
    if node.target is aten.permute.default:
        return node.args[1][0] % 2 == 1
    return node.target is not aten.transpose.int or (node.args[1] - node.args[2]) % 2 == 1
