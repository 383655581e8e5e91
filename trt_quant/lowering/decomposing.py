"""Breaks operators down into those that Torch-TensorRT converts, with its own decompositions.

It works node by node, where ``ExportedProgram.run_decompositions`` would trace the whole model again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table as all_decompositions
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from trt_quant.lowering.graph import Graph, aten, fake_of, named_arguments
from trt_quant.lowering.support import why_not_convertible
from trt_quant.lowering.tracing import splice, trace
from trt_quant.upstream import registry

_IDENTITIES = (
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_copy.default)


def decompose(graph: Graph, settings: Any) -> None:
    table = registry.decompositions(
        settings.enable_experimental_decompositions, settings.decompose_attention, settings.use_fp32_acc
    )
    simplify(graph)
    for node in graph.calls():
        if node.target is not aten.reshape.default and node.target in table:
            _expand(graph, node, table, settings)
    simplify(graph)


def decompose_unsupported(graph: Graph, settings: Any) -> None:
    """Try torch's other decompositions on what would otherwise break the graph."""
    for node in graph.calls():
        if node.target in _every_decomposition() and why_not_convertible(node, settings):
            _expand(graph, node, _every_decomposition(), settings, only_if_convertible=True)
    simplify(graph)


def simplify(graph: Graph) -> None:
    """Drop what only matters to strides and autograd, and spell each reshape and max pooling one way."""
    for node in graph.calls():
        if node.target in _IDENTITIES or _is_cast_to_own_type(node):
            graph.replace(node, node.args[0])
        elif node.target in _RESHAPES:
            node.target = aten.reshape.default
        elif str(node.target).endswith("d_with_indices.default") and "adaptive" not in str(node.target):
            _drop_pooling_indices(graph, node)
    graph.remove_unused()


def _is_cast_to_own_type(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default and fake_of(node).dtype == fake_of(node.args[0]).dtype


def _drop_pooling_indices(graph: Graph, node: fx.Node) -> None:
    if all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users):
        pool = getattr(aten, str(node.target).split(".")[1].removesuffix("_with_indices")).default
        with graph.before(node):
            values = graph.add(pool, named_arguments(node).values(), {}, fake_of(node)[0])
        graph.replace(node, [values, values])


def _expand(
    graph: Graph, node: fx.Node, table: Mapping[Any, Any], settings: Any, *, only_if_convertible: bool = False
) -> None:
    fakes = pytree.tree_leaves(fake_of([node, *node.all_input_nodes]))
    if registry.is_excluded(node, settings) or free_unbacked_symbols(
        [fake for fake in fakes if isinstance(fake, torch.Tensor | torch.SymInt)]
    ):
        return
    inner = registry.decompositions() if only_if_convertible else table
    try:
        traced, inputs = trace(
            graph, _decomposition(node.target, table[node.target]), node.args, node.kwargs, inner
        )
    except Exception:
        # Whatever can't be decomposed still runs, in PyTorch, and the report says so.
        return
    calls = traced.graph.find_nodes(op="call_function", target=node.target)
    if calls or (only_if_convertible and not all(_is_convertible(n, settings) for n in traced.graph.nodes)):
        return
    with graph.before(node):
        result = splice(graph, traced, inputs)
    graph.replace(node, result)


def _is_convertible(node: fx.Node, settings: Any) -> bool:
    simplified = node.target in (*_IDENTITIES, *_RESHAPES)
    return node.op != "call_function" or simplified or not why_not_convertible(node, settings)


@functools.cache
def _decomposition(target: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return target(*args, **kwargs) if result is NotImplemented else result

    return run


@functools.cache
def _every_decomposition() -> Mapping[Any, Any]:
    return {**all_decompositions, **registry.decompositions(attention=True)}
