"""Removes the views that would block lowering: ``as_strided``, and the transpose of a weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from trt_quant.errors import TrtQuantError
from trt_quant.ir.dataflow import downstream_of
from trt_quant.ir.folding import plain_matmul_operands
from trt_quant.ir.graph import Graph, fake_of, module_name, named_arguments
from trt_quant.ir.operators import LOWERED_MATMULS, aten
from trt_quant.ir.tracing import inline

_TRANSPOSES = (
    aten.t.default,
    aten.numpy_T.default,
    aten.transpose.int,
    aten.permute.default,
    aten.mT.default,
)


def gather_strided_views(graph: Graph) -> None:
    """Read the positions that the strides name from the tensor that owns the memory.

    as_strided(x[1:], (2, 2), (3, 1))  ->  x.flatten()[[[1, 2], [4, 5]]]
    """
    for node in graph.calls(aten.as_strided.default, aten.as_strided_copy.default):
        values, sizes, strides, offset = named_arguments(node).values()
        owner = _owner_of_memory(values)
        if owner.op == "get_attr":
            continue  # Folding evaluates it, on the tensor with its own strides.
        offset = fake_of(values).storage_offset() if offset is None else offset
        if isinstance(offset, torch.SymInt):
            raise TrtQuantError(
                "as_strided reads a view whose offset varies",
                where=module_name(node),
                remedy="Give it a storage_offset, or use Tensor.unfold or an index.",
            )
        with graph.before(node):
            graph.replace(node, inline(graph, _gathered, owner, _memory_order(owner), sizes, strides, offset))
    graph.remove_unused()


def _owner_of_memory(node: Any) -> fx.Node:
    def memory(other: fx.Node) -> set[StorageWeakRef]:
        fakes = fake_of(other) if isinstance(fake_of(other), list | tuple) else [fake_of(other)]
        return {StorageWeakRef(fake.untyped_storage()) for fake in fakes if isinstance(fake, Tensor)}

    while node.all_input_nodes and memory(node) & memory(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def _memory_order(owner: fx.Node) -> tuple[int, ...]:
    """Its axes from the largest stride to the smallest."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in fake_of(owner).stride()]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _gathered(
    owner: Tensor, order: tuple[int, ...], sizes: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Tensor:
    positions = torch.full((), offset, dtype=torch.int64, device=owner.device)
    for size, stride in zip(sizes, strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(size, device=owner.device) * stride
    return aten.index.Tensor(owner.permute(order).reshape(-1), [positions])


def absorb_transposes(graph: Graph) -> None:
    """Read a transposed weight through ``linear``. Folding would copy a weight that may be tied.

    x @ w.T  ->  linear(x, w)
    """
    varying = downstream_of(graph.fx.find_nodes(op="placeholder"))
    for node in graph.calls(*LOWERED_MATMULS):
        operands = plain_matmul_operands(node)
        if operands and _is_matrix_transpose(operands[1]) and fake_of(operands[0]).dim() > 1:
            values, transposed, bias = operands
            if transposed not in varying:
                with graph.before(node):
                    linear = graph.add(
                        aten.linear.default, (values, transposed.args[0], bias), {}, fake_of(node)
                    )
                graph.replace(node, linear)
    graph.remove_unused()


def _is_matrix_transpose(node: fx.Node) -> bool:
    if node.target not in _TRANSPOSES or fake_of(node).dim() != 2:
        return False
    if node.target is aten.permute.default:
        return node.args[1][0] % 2 == 1
    return node.target is not aten.transpose.int or (node.args[1] - node.args[2]) % 2 == 1
