"""Small rewrites that make ordinary operators safe for Torch-TensorRT's converters."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from trt_quant.lowering.graph import Graph, aten, fake_of, named_arguments

_COMPARISONS = [getattr(aten, name).Scalar for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_REDUCTIONS = (
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.prod.default, aten.prod.dim_int, aten.cumsum.default),
)


def promote_integers(graph: Graph) -> None:
    """Beside a float, PyTorch makes an integer tensor float. The converters make the float an integer."""
    for node in graph.calls(
        *_COMPARISONS, aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default
    ):
        values, *numbers = named_arguments(node).values()
        if not fake_of(values).is_floating_point() and any(isinstance(number, float) for number in numbers):
            with graph.before(node):
                node.update_arg(0, graph.cast(values, torch.get_default_dtype()))


def cast_before_reducing(graph: Graph) -> None:
    """The converters reduce in the input's type, so ``x.sum(dtype=torch.float32)`` would overflow in FP16."""
    for node in graph.calls(*_REDUCTIONS):
        if (dtype := named_arguments(node)["dtype"]) is not None and dtype.is_floating_point:
            with graph.before(node):
                node.update_arg(0, graph.cast(node.args[0], dtype))


def squeeze_fixed_dimensions(graph: Graph) -> None:
    """Export keeps a dimension that varies, and the converter fails if it is even named."""
    for node in graph.calls(aten.squeeze.dim, aten.squeeze.dims):
        values, axes = named_arguments(node).values()
        shape, axes = fake_of(values).shape, [axes] if isinstance(axes, int) else axes
        if shape and not all(isinstance(shape[axis], int) for axis in axes):
            ones = [axis for axis in axes if statically_known_true(shape[axis] == 1)]
            with graph.before(node):
                graph.replace(node, graph.call(aten.squeeze.dims, values, ones) if ones else values)


def count_slices_from_the_start(graph: Graph) -> None:
    """The converter takes a run-time bound as it is, so ``x[:-n]`` must become ``x[:len(x) - n]``."""
    for node in graph.calls(aten.slice.Tensor):
        arguments = named_arguments(node)
        for name in ("start", "end"):
            bound = arguments[name]
            length = fake_of(arguments["self"]).shape[arguments["dim"]]
            if isinstance(bound, int) and statically_known_true(length + bound < 0):
                # PyTorch stops at the first element, where the converter wraps around.
                arguments[name] = 0
                node.args, node.kwargs = tuple(arguments.values()), {}
            elif isinstance(bound, fx.Node) and statically_known_true(fake_of(bound) < 0):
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


def join_heads_without_the_batch(graph: Graph) -> None:
    """RTX 1.6's builder crashes where 16-bit attention, written as matmuls, goes from 1 batch to 2D."""
    for node in graph.calls(aten.permute.default):
        heads: Any = node.args[0]
        fake = fake_of(heads)
        is_attention = heads.target is aten.matmul.default and node.args[1] == [0, 2, 1, 3]
        if is_attention and fake.element_size() == 2 and statically_known_true(fake.shape[0] == 1):
            for user in list(node.users):
                if user.target is aten.reshape.default and fake_of(user).dim() == 2:
                    with graph.before(user):
                        alone = graph.call(aten.squeeze.dim, heads, 0)
                        user.update_arg(0, graph.call(aten.permute.default, alone, [1, 0, 2]))
    graph.remove_unused()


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
