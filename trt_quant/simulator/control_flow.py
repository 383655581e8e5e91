"""Loops and conditionals. Each takes its boundary layers and the values that it reads from outside."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trt_quant.simulator.layers.registry import choose
from trt_quant.simulator.network import Layer, TensorType

# Computes the named tensors from those in a scope, and adds them to it.
Evaluate = Callable[[Sequence[str], dict[str, Tensor]], None]


def evaluate_region(
    boundary: list[Layer], outside: dict[str, Tensor], evaluate: Evaluate, types: dict[str, TensorType]
) -> list[Tensor]:
    """Return the values of the region's output layers, in their order."""
    if _of_kind(boundary, "condition"):
        return _conditional(boundary, outside, evaluate)
    return _loop(boundary, outside, evaluate, types)


def _of_kind(boundary: list[Layer], kind: str) -> list[Layer]:
    return [layer for layer in boundary if layer.kind == kind]


def _input(layer: Layer, index: int = 0) -> str:
    name = layer.inputs[index] if index < len(layer.inputs) else None
    if name is None:
        raise ValueError(f"input {index} of {layer.name} is not set")
    return name


def _conditional(boundary: list[Layer], outside: dict[str, Tensor], evaluate: Evaluate) -> list[Tensor]:
    (condition,) = _of_kind(boundary, "condition")
    branch = 0 if outside[_input(condition)] else 1
    entries = {layer.outputs[0]: outside[_input(layer)] for layer in _of_kind(boundary, "conditional_input")}
    scope = outside | entries
    results = [_input(layer, branch) for layer in _of_kind(boundary, "conditional_output")]
    evaluate(results, scope)
    return [scope[name] for name in results]


def _loop(
    boundary: list[Layer], outside: dict[str, Tensor], evaluate: Evaluate, types: dict[str, TensorType]
) -> list[Tensor]:
    limits = {layer.attributes["limit"]: _input(layer) for layer in _of_kind(boundary, "trip_limit")}
    if not limits or not limits.keys() <= {"count", "while"}:
        raise ValueError(f"a loop needs a trip limit 'count' or 'while', but has {list(limits)}")
    recurrences, exits = _of_kind(boundary, "recurrence"), _of_kind(boundary, "loop_output")
    state = {layer.outputs[0]: outside[_input(layer)] for layer in recurrences}
    updates = {layer.outputs[0]: _input(layer, 1) for layer in recurrences}
    history: dict[str, list[Tensor]] = {
        _input(layer): [] for layer in exits if layer.attributes["mode"] != "last_value"
    }
    last_values = {_input(layer) for layer in exits if layer.attributes["mode"] == "last_value"}
    count = int(outside[limits["count"]]) if "count" in limits else math.inf
    trip = 0
    while trip < count:
        scope = outside | state
        for layer in _of_kind(boundary, "iterator"):
            source, axis = outside[_input(layer)], layer.attributes["axis"]
            # An iterator may be exhausted on the trip whose condition ends the loop.
            if trip < source.shape[axis]:
                scope[layer.outputs[0]] = source.select(axis, ~trip if layer.attributes["reverse"] else trip)
        if "while" in limits:
            evaluate([limits["while"]], scope)
            if not scope[limits["while"]]:
                break
        if trip + 1 == count:
            # An update that nothing will read may index past the end, as embedding_bag's does.
            updates = {name: update for name, update in updates.items() if name in last_values}
        evaluate([*updates.values(), *history], scope)
        state = {name: scope[update] for name, update in updates.items()}
        for name, values in history.items():
            values.append(scope[name])
        trip += 1

    results = []
    for layer in exits:
        name = _input(layer)
        if layer.attributes["mode"] != "last_value":
            results.append(_concatenate(layer, history[name], outside, types[name]))
        elif name in state:
            results.append(state[name])
        else:
            raise ValueError(f"{layer.name} takes the last value of a tensor that is not a recurrence")
    return results


def _concatenate(
    layer: Layer, values: list[Tensor], outside: dict[str, Tensor], stated: TensorType
) -> Tensor:
    """Stack one value a trip. The layer's length may exceed the trips; TensorRT leaves the rest undefined."""
    direction = choose({"concatenate": 1, "reverse": -1}, layer.attributes["mode"], "loop output")
    length = int(outside[_input(layer, 1)]) if len(layer.inputs) > 1 else len(values)
    if length < len(values):
        raise ValueError(f"{layer.name} has room for {length} values, but the loop made {len(values)}")
    shape = values[0].shape if values else [max(extent, 0) for extent in stated.shape or ()]
    stacked = torch.zeros(length, *shape, dtype=stated.torch_dtype)
    if values:
        stacked[: len(values)] = torch.stack(values[::direction])
    return stacked.movedim(0, layer.attributes["axis"])
