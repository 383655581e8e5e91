"""Turns a graph from Dynamo, whose weights are arguments, into a module that holds them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import Range

_GROWTH = 8


class State:
    """The weights and numbers that an engine was built with, by position. It keeps no weight alive."""

    def __init__(self, weights: dict[int, Tensor], numbers: dict[int, Any]) -> None:
        self._weights = {index: (weakref.ref(weight), _stamp(weight)) for index, weight in weights.items()}
        self._numbers = {index: _as_number(number) for index, number in numbers.items()}

    def matches(self, args: Sequence[Any]) -> bool:
        return all(_as_number(args[index]) == number for index, number in self._numbers.items()) and all(
            weight() is args[index] and _stamp(args[index]) == stamp
            for index, (weight, stamp) in self._weights.items()
        )

    def is_outdated(self) -> bool:
        kept = ((reference(), stamp) for reference, stamp in self._weights.values())
        return any(weight is None or _stamp(weight) != stamp for weight, stamp in kept)


def _stamp(weight: Tensor) -> tuple[int, int]:
    """Return a value that changes when the weight is written to or gets other memory."""
    address = weight.data_ptr() if type(weight) in (Tensor, nn.Parameter) else 0
    return address, 0 if weight.is_inference() else weight._version


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


class DynamoGraph:
    """Sorts the graph's arguments into weights, inputs, sizes of inputs, and other numbers."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self._weights: list[int] = []
        self._numbers: list[int] = []
        # For each input and dimension, the min and max size, or None where it is fixed.
        self._inputs: dict[int, list[tuple[int, int | None] | None]] = {}
        places: dict[str, tuple[int, int]] = {}
        scalars = {}
        for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
            example = node.meta.get("example_value")
            if not isinstance(example, Tensor):
                scalars[index] = str(example) if isinstance(example, torch.SymInt) else None
            elif _is_python_number(node):
                self._numbers.append(index)
            elif _is_weight(node):
                self._weights.append(index)
            else:
                self._inputs[index] = [_bounds(size) for size in example.shape]
                places |= {str(s): (index, axis) for axis, s in enumerate(example.shape) if _bounds(s)}
        self._sizes = {index: places[symbol] for index, symbol in scalars.items() if symbol in places}
        self._numbers += [index for index in scalars if index not in self._sizes]

    def inputs(self, args: Sequence[Any]) -> list[Tensor]:
        return [args[index] for index in self._inputs]

    def state(self, args: Sequence[Any]) -> State:
        return State({i: args[i] for i in self._weights}, {i: args[i] for i in self._numbers})

    def ranges(self, args: Sequence[Any]) -> list[Input]:
        """Return the inputs' specs. A dimension with no upper bound gets a multiple of its present size."""
        specs = []
        for index, bounds in self._inputs.items():
            dimensions = (
                Range(min(bound[0], size), size, bound[1] or _GROWTH * size) if bound else size
                for bound, size in zip(bounds, args[index].shape, strict=True)
            )
            specs.append(Input.of_ranges(dimensions, args[index].dtype))
        return specs

    def frozen(self, args: Sequence[Any]) -> nn.Module:
        """Return a module that holds the weights and numbers of `args`, and takes only the inputs."""
        root, graph = nn.Module(), fx.Graph()
        root.weights, root.layers = nn.Module(), nn.Module()
        originals = self.module.graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = {originals[i]: graph.placeholder(f"input_{i}") for i in self._inputs}
        numbers = {originals[index]: _as_number(args[index]) for index in self._numbers}
        values |= numbers
        for index, (tensor, axis) in self._sizes.items():
            values[originals[index]] = graph.call_method("size", (values[originals[tensor]], axis))
        weights = {originals[index]: args[index] for index in self._weights}

        def value_of(node: fx.Node) -> Any:
            if node not in values:
                root.weights.register_buffer(node.name, weights[node])  # type: ignore[union-attr]
                values[node] = graph.get_attr(f"weights.{node.name}")
            return values[node]

        for node in self.module.graph.nodes:
            if node.op == "call_method" and node.target == "item" and node.args[0] in numbers:
                values[node] = values[node.args[0]]
            elif node.target is nn.functional.linear and len(node.args) > 1 and node.args[1] in weights:
                root.layers.add_module(node.name, _Linear(weights[node.args[1]]))
                operands = fx.map_arg(((node.args[0], *node.args[2:]), node.kwargs), value_of)
                values[node] = graph.call_module(f"layers.{node.name}", *operands)
            elif node.op != "placeholder":
                if node.op in ("get_attr", "call_module"):
                    name = node.target.partition(".")[0]
                    setattr(root, name, getattr(self.module, name))
                values[node] = graph.node_copy(node, value_of)
                values[node].meta.clear()
        frozen = fx.GraphModule(root, graph)
        # An exported submodule refuses eval().
        with contextlib.suppress(NotImplementedError):
            frozen.eval()
        return frozen


class _Linear(nn.Linear):
    """A module for a call of ``F.linear``, so that torchao's input quantizer can be attached to it."""

    def __init__(self, weight: Tensor) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape[0], weight.shape[-1]
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(input, self.weight, bias)


def _is_weight(node: fx.Node) -> bool:
    """Whether the placeholder is a parameter, or a module's buffer or tensor attribute."""
    is_static = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
    return is_static or isinstance(node.meta["example_value"], nn.Parameter)


def _is_python_number(node: fx.Node) -> bool:
    """Whether the placeholder is a Python float, which Dynamo passes as a tensor if it may vary."""
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def _bounds(size: Any) -> tuple[int, int | None] | None:
    if isinstance(size, int) or not size.node.expr.free_symbols:
        return None
    allowed = size.node.shape_env.bound_sympy(size.node.expr)
    return max(int(allowed.lower), 1), int(allowed.upper) if allowed.upper.is_Integer else None
