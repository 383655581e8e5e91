"""Removes the common in-place operators from a graph, so that torch need not trace it again."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.operators import aten
from trt_quant.ir.tracing import is_mutating

_SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}


def remove_plain_mutations(graph: Graph) -> bool:
    """Turn ``y.relu_()`` into ``y.relu()`` where nothing else sees `y`. Return whether none is left."""
    if written_through_hidden_views(graph.fx):
        return False
    for node in graph.calls():
        if not is_mutating(node):
            continue
        target: Any = node.args[0] if node.args else None
        name, overload = node.target.__name__.split(".")
        twin = getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
        if twin is None or not isinstance(target, fx.Node):
            return False
        if target.op == "get_attr" and len(target.users) == 1 and not node.users:
            graph.erase(node)  # A counter that nothing reads, such as a batch norm's.
        elif name == "detach_" or (_is_private(target, node) and _same_result_type(graph, twin, node)):
            node.target = twin
        elif node.target is not aten.copy_.default or not _scatter_instead(graph, node):
            return False
    return True


def written_through_hidden_views(graph: fx.Graph) -> set[Any]:
    """Return the operators that make an undeclared view of memory which some call writes."""
    written = _storages([node for node in graph.nodes if is_mutating(node)])
    sharing = (node for node in graph.nodes if written and written & _storages([node]))
    return {node.target for node in sharing if _hides_a_view(node)}


def _scatter_instead(graph: Graph, copy: fx.Node) -> bool:
    """Turn ``y[i] = x`` into a new `y` for all later readers, if `y` is new and has only slices for views."""
    chain: list[Any] = [copy.args[0]]
    while chain[-1].target in _SCATTERS:
        chain.append(chain[-1].args[0])
    views = chain[-1:]
    for view in views:
        views += [user for user in view.users if user < copy and user.target in _SCATTERS]
    earlier = {user for view in views for user in view.users if user < copy} - {*views}
    if copy.users or any(map(_may_alias, [chain[-1], *earlier])):
        return False
    later = {view: [user for user in view.users if copy < user] for view in views}
    with graph.before(copy):
        written = graph.add(aten.copy.default, copy.args, copy.kwargs, fake_of(chain[0]))
        for view, base in itertools.pairwise(chain):
            written = graph.add(
                _SCATTERS[view.target], (base, written, *view.args[1:]), view.kwargs, fake_of(base)
            )
        renewed = {views[0]: written}
        for view in views[1:]:
            renewed[view] = graph.add(
                view.target, (renewed[view.args[0]], *view.args[1:]), view.kwargs, fake_of(view)
            )
    for view, users in later.items():
        for user in users:
            user.replace_input_with(view, renewed[view])
    graph.erase(copy)
    return True


def _is_private(target: fx.Node, mutation: fx.Node) -> bool:
    """Whether it is a new tensor with no views, and no reader after the mutation."""
    others = [user for user in target.users if user is not mutation]
    return not _may_alias(target) and all(user < mutation and not _may_alias(user) for user in others)


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    returns_a_view = any(result.alias_info for result in node.target._schema.returns)
    # Batch norm has that tag only for its running statistics.
    is_suspect = torch.Tag.maybe_aliasing_or_mutating in node.target.tags and "norm" not in str(node.target)
    return returns_a_view or is_suspect


def _hides_a_view(node: fx.Node) -> bool:
    """Whether a result shares an operand's memory, though the schema doesn't say so, as ``type_as``'s may."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    is_declared = any(result.alias_info for result in node.target._schema.returns)
    return not is_declared and not _storages([node]).isdisjoint(_storages(node.all_input_nodes))


def _storages(nodes: list[fx.Node]) -> set[StorageWeakRef]:
    fakes = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    stored = (one for one in fakes if isinstance(one, Tensor) and torch._C._has_storage(one))
    return {StorageWeakRef(one.untyped_storage()) for one in stored}


def _same_result_type(graph: Graph, twin: Any, node: fx.Node) -> bool:
    with graph.fake_mode:
        return bool(twin(*fake_of(node.args), **fake_of(node.kwargs)).dtype == fake_of(node).dtype)
