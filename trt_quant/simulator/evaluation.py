"""Evaluates a network's layers, checking each result against what TensorRT states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.simulator.control_flow import evaluate_region
from trt_quant.simulator.layers import evaluate_layer
from trt_quant.simulator.network import Layer, Network
from trt_quant.simulator.schedule import Schedule, Step, planner_of

# A tensor computed from weights alone is kept only up to this many elements: keeping them all would
# hold the whole model in floating point.
_LARGEST_KEPT_WEIGHT = 4096
_PRODUCTS_AT_ONCE = 2**22


Disturb = Callable[[Layer, Tensor], Tensor]


def run(
    network: Network, inputs: Mapping[str, Tensor], *, tie_bias: int = 0, disturb: Disturb | None = None
) -> dict[str, Tensor]:
    """Compute the network's outputs, dropping every other value after its last use.

    `disturb` may change each layer's result, and `tie_bias` is as for `Simulation`.
    """
    if inputs.keys() != set(network.inputs):
        raise TrtQuantError(f"the network takes the inputs {network.inputs}, but was given {list(inputs)}")
    values = _checked(network, inputs)
    _Evaluator(network, tie_bias, disturb).follow(planner_of(network).whole_network, values)
    # An output may be a view of an input or of a weight, which the caller must be free to overwrite.
    return {name: values[name].clone(memory_format=torch.contiguous_format) for name in network.outputs}


class Simulation:
    """Computes tensors of a network on demand, and remembers them.

    ``known`` holds the network's inputs, and any other tensors whose consumers should see the given
    value instead of the computed one. A ``tie_bias`` of 1 or -1 pushes values on a rounding tie away
    from zero or toward it. The returned tensors are shared: don't change them in place.
    """

    def __init__(self, network: Network, known: Mapping[str, Tensor], *, tie_bias: int = 0) -> None:
        if tie_bias not in (-1, 0, 1):
            raise TrtQuantError(f"tie_bias must be -1, 0 or 1, not {tie_bias!r}")
        self.network = network
        self._planner = planner_of(network)
        self._evaluator = _Evaluator(network, tie_bias)
        self._known = _checked(network, known)
        self._values = dict(self._known)

    def with_known(self, more: Mapping[str, Tensor]) -> Simulation:
        """A new simulation with no tie bias, that knows these tensors too. Only they are checked."""
        other = Simulation(self.network, more)
        other._known = self._known | other._known
        other._values = dict(other._known)
        return other

    def value(self, name: str) -> Tensor:
        """The tensor's known value, or else its computed one."""
        return self._gather([name])[name]

    @torch.no_grad()
    def compute(self, name: str) -> Tensor:
        """What the tensor's producer makes of the values of its inputs, even if the tensor is known."""
        if self.network.producer(name) is None:
            raise TrtQuantError(f"{name!r} is an input of the network, so no layer computes it")
        step = self._planner.step_of(name)
        return self._evaluator.evaluate(step, self._gather(step.needs))[step.outputs.index(name)]

    @torch.no_grad()
    def _gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        for step, finished in self._planner.schedule(names, self._values):
            for name, result in zip(step.outputs, self._evaluator.evaluate(step, self._values), strict=True):
                self._values.setdefault(name, result)
            self._forget_large_weights(finished)
        gathered = {name: self._values[name] for name in names}
        self._forget_large_weights(gathered)
        return gathered

    def _forget_large_weights(self, names: Iterable[str]) -> None:
        for name in names:
            is_computed_weight = name in self._planner.from_weights and name not in self._known
            if is_computed_weight and self._values[name].numel() > _LARGEST_KEPT_WEIGHT:
                del self._values[name]


class _Evaluator:
    def __init__(self, network: Network, tie_bias: int = 0, disturb: Disturb | None = None) -> None:
        self._network = network
        self._disturb = disturb
        self._tie_bias = tie_bias

    @torch.no_grad()
    def follow(self, schedule: Schedule, values: dict[str, Tensor]) -> None:
        for step, finished in schedule:
            values.update(zip(step.outputs, self.evaluate(step, values), strict=True))
            for name in finished:
                del values[name]

    def evaluate(self, step: Step, values: Mapping[str, Tensor]) -> Sequence[Tensor]:
        layer, types = step.layers[0], self._network.tensors
        try:
            if step.is_region:
                outside = {name: values[name] for name in step.needs}
                results: Sequence[Tensor] = evaluate_region(step.layers, outside, self._extend, types)
            elif len(step.layers) == 2:
                results = [_sum_in_parts(layer, step.layers[1], [values[name] for name in step.needs])]
            else:
                inputs = [None if name is None else values[name] for name in layer.inputs]
                results = evaluate_layer(layer.kind, inputs, layer.attributes, self._tie_bias)
        except (ValueError, RuntimeError, LookupError, TypeError) as error:
            raise TrtQuantError(
                f"can't simulate this {layer.kind} layer: {error}", where=layer.name
            ) from error
        for name, result in zip(step.outputs, results, strict=True):
            if not types[name].admits(result):
                raise TrtQuantError(
                    f"TensorRT states that {name!r} is {types[name]}, but it came out as {_describe(result)}",
                    where=layer.name,
                )
        return [self._disturb(layer, result) for result in results] if self._disturb else results

    def _extend(self, targets: Sequence[str], scope: dict[str, Tensor]) -> None:
        self.follow(planner_of(self._network).schedule(targets, scope), scope)


def _sum_in_parts(total: Layer, product: Layer, factors: Sequence[Tensor]) -> Tensor:
    """Evaluate both layers on a few rows at a time. The whole product may hold a weight for each row."""
    rows, *rest = torch.broadcast_shapes(*(factor.shape for factor in factors))
    count = max(_PRODUCTS_AT_ONCE // max(math.prod(rest), 1), 1)
    parts = zip(*(factor.expand(rows, *factor.shape[1:]).split(count) for factor in factors), strict=True)
    products = (evaluate_layer(product.kind, part, product.attributes, 0) for part in parts)
    return torch.cat([evaluate_layer(total.kind, one, total.attributes, 0)[0] for one in products])


def _checked(network: Network, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, value in given.items():
        if name not in network.tensors:
            raise TrtQuantError(f"the network has no tensor named {name!r}")
        if not isinstance(value, Tensor) or not network.tensors[name].admits(value):
            raise TrtQuantError(f"{name!r} must be {network.tensors[name]}, but is {_describe(value)}")
    return {name: value.detach().cpu() for name, value in given.items()}


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"
