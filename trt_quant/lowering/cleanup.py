"""Small rewrites that make ordinary operators safe for Torch-TensorRT's converters."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from trt_quant.lowering.graph import Graph, aten, fake_of, named_arguments


def count_slices_from_the_start(graph: Graph) -> None:
    """The converter takes a run-time bound as it is, so ``x[:-n]`` must become ``x[:len(x) - n]``."""
    for node in graph.calls(aten.slice.Tensor):
        arguments = named_arguments(node)
        for name in ("start", "end"):
            bound = arguments[name]
            if isinstance(bound, fx.Node) and statically_known_true(fake_of(bound) < 0):
                with graph.before(node):
                    size = graph.sizes(arguments["self"])[arguments["dim"]]
                    arguments[name] = graph.call(operator.add, size, bound)
                node.args, node.kwargs = tuple(arguments.values()), {}


def spell_out_inferred_sizes(graph: Graph) -> None:
    """Beside sizes that vary, TensorRT takes a reshape's -1 to vary too, and then refuses attention heads."""
    for node in graph.calls(aten.reshape.default):
        values, shape = node.args[0], node.args[1]
        if isinstance(shape, list | tuple) and any(isinstance(size, fx.Node) for size in shape):
            sizes = zip(shape, fake_of(node).shape, strict=True)
            node.args = (
                values,
                [found if asked == -1 and type(found) is int else asked for asked, found in sizes],
            )


def truncate_double(graph: Graph) -> None:
    """Compute FP64 in FP32. The model's inputs and outputs keep their types."""

    def narrowed(item: object) -> object:
        if isinstance(item, Tensor) and item.dtype == torch.float64:
            return item.float()
        return torch.float32 if item is torch.float64 else item

    output = graph.fx.output_node()
    wide_outputs = [
        node for node in output.all_input_nodes if getattr(fake_of(node), "dtype", None) == torch.float64
    ]
    graph.constants.update({name: narrowed(tensor) for name, tensor in graph.constants.items()})  # type: ignore[misc]
    for node in list(graph.fx.nodes):
        if node.op in ("call_function", "get_attr"):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), narrowed)
            with graph.fake_mode:
                node.meta["val"] = map_aggregate(fake_of(node), narrowed)
    for node in graph.fx.find_nodes(op="placeholder"):
        if getattr(fake_of(node), "dtype", None) == torch.float64:
            for user in [user for user in node.users if user is not output]:
                with graph.before(user):
                    user.replace_input_with(node, graph.cast(node, torch.float32))
    for node in wide_outputs:
        with graph.before(output):
            output.replace_input_with(node, graph.cast(node, torch.float64))
