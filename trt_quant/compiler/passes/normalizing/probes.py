"""Marks the values that `verify` can find in both the network and the user's model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from torch import Tensor, fx

from trt_quant.common.text import class_name
from trt_quant.compiler.export.lora import SwappableLora
from trt_quant.formats import InputQuantizer
from trt_quant.ir.dataflow import downstream_of
from trt_quant.ir.graph import Graph, clean_path, fake_of, module_path
from trt_quant.ir.marks import add_probes
from trt_quant.ir.operators import aten, kind_of
from trt_quant.signature.probe import LINEAR_INPUT, MODULE_INPUT, Probe


def mark_probes(graph: Graph, is_quantizer: Callable[[fx.Node], bool]) -> None:
    """Mark the result of each layer, and the input of each quantizer."""
    seen: Counter[tuple[str, str]] = Counter()
    for node in graph.calls():
        # The user's model computes its adapter in other modules, or has none.
        if (kind := kind_of(node.target)) and not _is_in(node, SwappableLora):
            place = module_path(node), kind
            marked = node.args[0] if kind == "quantizer" else node
            # torchao quantizes such a result inside the call, so the float one is never visible.
            if not any(_is_in(user, InputQuantizer) and _is_output(user) for user in node.users):
                add_probes(marked, Probe(*place, seen[place]))
            seen[place] += 1
    _mark_module_inputs(graph, is_quantizer)
    _mark_linear_inputs(graph)


def _mark_linear_inputs(graph: Graph) -> None:
    """Mark the unquantized input of each ``F.linear`` that uses another module's weight and quantizer."""
    seen: Counter[str] = Counter()
    for node in graph.calls(aten.linear.default):
        path, rounded = module_path(node), node.args[0]
        if _is_in(rounded, InputQuantizer) and module_path(rounded).rpartition(".")[0] != path:
            call, pending = rounded.meta["nn_module_stack"].keys(), [rounded]
            while pending:
                earlier = pending.pop()
                if (earlier.meta.get("nn_module_stack") or {}).keys() == call:
                    pending += [n for n in earlier.all_input_nodes if isinstance(fake_of(n), Tensor)][:1]
                elif not graph.is_constant(earlier):
                    add_probes(earlier, Probe(path, LINEAR_INPUT, seen[path]))
        seen[path] += 1


def _mark_module_inputs(graph: Graph, is_quantizer: Callable[[fx.Node], bool]) -> None:
    """Mark the input of each module that quantizes, since an eager run hides the quantizer's own input."""
    varying = downstream_of(graph.fx.find_nodes(op="placeholder"))
    members: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
    quantizing = set()
    for node in graph.calls():
        calls = [
            (key, clean_path(entry[0])) for key, entry in (node.meta.get("nn_module_stack") or {}).items()
        ]
        for call in calls:
            members[call].append(node)
        if node in varying and calls and is_quantizer(node) and not kind_of(node.target):
            # The layer around a quantizer that we attached is the module that the user's model has.
            quantizing.update(calls[-2:] if _is_in(node, InputQuantizer) else calls[-1:])
    seen: Counter[str] = Counter()
    for call, nodes in members.items():
        path = call[1]
        if call in quantizing:
            inside = set(nodes)
            inputs = {a for node in nodes for a in node.all_input_nodes if a in varying and a not in inside}
            tensors = [node for node in inputs if isinstance(fake_of(node), Tensor)]
            if len(tensors) == 1:
                add_probes(tensors[0], Probe(path, MODULE_INPUT, seen[path]))
        seen[path] += 1


def _is_in(node: fx.Node, kind: type) -> bool:
    """Whether the innermost module that made the node has this class."""
    stack = node.meta.get("nn_module_stack")
    return bool(stack) and next(reversed(stack.values()))[1] == class_name(kind)


def _is_output(node: fx.Node) -> bool:
    return module_path(node).endswith("output_quantizer")
