"""Evaluates the compiled networks piece by piece, each piece from the model's own values.

Whole-model error can't judge quantized activations: one value that rounds the other way changes all that
follows. Restarting from the model's value at each probe keeps each difference in the layer that made it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program
from trt_quant.signature.probe import Probe
from trt_quant.signature.structure import flatten_with_paths
from trt_quant.simulator import Network, Simulation

_SUMS_OF_PRODUCTS = ("matrix_multiply", "einsum", "convolution", "deconvolution")
# Noise before these could flip a quantized value, and the step would count as rounding error.
_ROUNDING_KINDS = ("quantize", "dynamic_quantize", "dequantize")
_ROUNDING_OPERATIONS = ("round", "floor", "ceil")


@dataclass(frozen=True)
class Output:
    """One of the model's outputs, by the keys, indices and attribute names that lead to it."""

    keys: tuple[Any, ...]
    kind = "output"


Place = Probe | Output
"""Where a value is compared."""


@dataclass(frozen=True)
class Replay:
    """A program with its flat inputs, and the model's values at the probes for those inputs."""

    program: Program
    inputs: Sequence[Any]
    values: Mapping[Probe, Tensor]

    def run(
        self, only: Collection[Place] | None = None, *, tie_bias: int = 0, noise: float = 0.0, seed: int = 0
    ) -> dict[Place, Any]:
        """Return the network's value at each output, and at each probe or `only` some of them.

        Args:
            tie_bias: 1 or -1 rounds every tie in a quantizer away from zero, or toward it.
            noise: The relative size of random errors to put on the operands that each value comes from.
        """
        results: dict[Place, Any] = {}
        generator = torch.Generator().manual_seed(seed)

        def run_engine(engine: Engine, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
            network, known = engine.kept_network(), self._known_tensors(engine, inputs)
            simulation = Simulation(network, known, tie_bias=tie_bias)

            def compute(name: str) -> Tensor:
                if not noise:
                    return simulation.compute(name)
                operands = dict.fromkeys(_operands_of(name, network, known))
                noisy = {item: _perturb(simulation.value(item), noise, generator) for item in operands}
                return simulation.with_known(noisy).compute(name)

            for probe, name in engine.probes.items():
                if probe in self.values and (only is None or probe in only):
                    results[probe] = _in_shape(compute(name), self.values[probe].shape)
            return [known[s.name] if s.name in known else compute(s.name) for s in engine.outputs]

        return results | outputs_by_keys(self.program.run(self.inputs, run_engine, torch.device("cpu")))

    def _known_tensors(self, engine: Engine, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        known = engine.bind(inputs)
        for probe, name in engine.probes.items():
            if probe in self.values:
                stated = engine.kept_network().tensors[name]
                value = _in_shape(self.values[probe], stated.shape).to(stated.torch_dtype)
                if stated.admits(value):
                    known.setdefault(name, value)
        return known


def outputs_by_keys(output: Any) -> dict[Place, Any]:
    """Return the leaves by their keys, so that it does not matter which classes hold them."""
    return {Output(tuple(map(_plain_key, path))): leaf for path, leaf in flatten_with_paths(output)}


def _plain_key(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name)), str(entry))


def _operands_of(name: str, network: Network, known: Collection[str]) -> Iterator[str]:
    """Walk back from a tensor, and yield the nearest inputs of sums of products, and known tensors."""
    pending, seen = [name], set()
    while pending:
        layer = network.producer(pending.pop())
        if layer is None or layer.kind in _ROUNDING_KINDS or "region" in layer.attributes:
            continue
        if layer.attributes.get("op") in _ROUNDING_OPERATIONS:
            continue
        product = network.summed_product(layer)
        is_sum = product is not None or layer.kind in _SUMS_OF_PRODUCTS
        for operand in (product or layer).inputs[:1] if is_sum else layer.inputs:
            if operand is not None and operand not in seen:
                seen.add(operand)
                if is_sum or operand in known:
                    yield operand
                else:
                    pending.append(operand)


def _perturb(value: Tensor, noise: float, generator: torch.Generator) -> Tensor:
    if not value.is_floating_point():
        return value
    errors = torch.rand(value.shape, generator=generator).mul_(2).sub_(1).mul_(math.sqrt(3)).mul_(noise)
    return (value.float() * errors.add_(1)).to(value.dtype)


def _in_shape(value: Tensor, shape: Sequence[int] | None) -> Tensor:
    """Reshape a value, since the network may hold it as a matrix. One that does not fit is left as it is."""
    try:
        return value if shape is None or list(shape).count(-1) > 1 else value.reshape(tuple(shape))
    except RuntimeError:
        return value
