"""Traces a Python function into ATen nodes of the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from trt_quant.ir.graph import Graph, describe_call, fake_of, mark_lowered
from trt_quant.upstream.torch_patches import tracing_no_modules


@contextlib.contextmanager
def without_debugging_aids() -> Iterator[None]:
    """Skip nodes' stack traces and the graph's Python code. They take a third of export's time."""
    was_off, fx.config.do_not_emit_stack_traces = fx.config.do_not_emit_stack_traces, True
    try:
        with _use_lazy_graph_module(True):
            yield
    finally:
        fx.config.do_not_emit_stack_traces = was_off


def inline(graph: Graph, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Trace the call into the graph and return its result. With constant arguments, evaluate it."""
    args = tuple(graph.constant(item) if isinstance(item, torch.Tensor) else item for item in args)
    if all(map(graph.is_constant, args)):
        return graph.as_nodes(function(*graph.value(args), **kwargs))
    with graph.shape_env.suppress_guards():
        traced, inputs = trace(graph, function, args, kwargs, graph.decompositions)
    return splice(graph, traced, inputs)


def trace(
    graph: Graph, function: Callable[..., Any], args: Any, kwargs: Any, table: Mapping[Any, Any]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Return the function's graph, and the nodes that its placeholders stand for.

    A model repeats its layers, so each distinct call is traced once.
    """
    inputs: list[fx.Node] = []
    map_arg((args, kwargs), inputs.append)
    key = function, id(table), describe_call(args, kwargs)
    if key not in graph.traces:

        def flat_function(*values: Any) -> Any:
            remaining = iter(values)
            real_args, real_kwargs = map_arg((args, kwargs), lambda _: next(remaining))
            result = function(*real_args, **real_kwargs)
            # The tracer would record a named tuple's constructor as a call.
            return tuple(result) if isinstance(result, tuple) else result

        def run(body: Callable[..., Any]) -> fx.GraphModule:
            with graph.fake_mode:
                fakes = [_fresh(fake_of(node)) for node in inputs]
                return make_fx(body, table, _allow_non_fake_inputs=True)(*fakes)

        # With oneDNN on, an LSTM would be traced to an operator that only a CPU has.
        # With NNPACK on, a convolution would ask if the batch is under 16, which a dynamic one may not know.
        with (
            enable_python_dispatcher(),
            tracing_no_modules(),
            without_debugging_aids(),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.backends.nnpack.flags(enabled=False),
        ):
            traced = run(flat_function)
            if any(is_mutating(node) for node in traced.graph.nodes):
                traced = run(torch.func.functionalize(traced))
        mark_lowered(traced)
        graph.traces[key] = traced
    return graph.traces[key], inputs


def splice(graph: Graph, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Copy the module's nodes to the graph's insertion point, and return what it returns."""
    placeholders = module.graph.find_nodes(op="placeholder")
    copies: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
    for node in module.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "get_attr":
            copies[node] = copy_attribute(graph, module, node)
        elif node.op == "call_function":
            copies[node] = graph.add(node.target, args, kwargs, node.meta.get("val"))
            if node.meta.get("nn_module_stack"):
                copies[node].meta["nn_module_stack"] = node.meta["nn_module_stack"]
        elif node.op == "output":
            return args[0]
    raise AssertionError("a graph ends in an output")


def copy_attribute(graph: Graph, module: fx.GraphModule, node: fx.Node) -> fx.Node:
    attribute = fx.graph_module._get_attr(module, str(node.target))
    if isinstance(attribute, torch.Tensor):
        constant = getattr(attribute, "constant", None)
        return graph.constant(attribute if constant is None else constant)
    name = f"subgraph_{len(graph.subgraphs)}"
    graph.subgraphs[name] = attribute
    return graph.fx.create_node("get_attr", name)


def is_mutating(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _fresh(fake: Any) -> Any:
    """Return a new contiguous fake. The tracer tells inputs apart by identity; engines have no strides."""
    if isinstance(fake, torch.Tensor):
        return torch.empty(fake.shape, dtype=fake.dtype, device=fake.device)
    return fake
