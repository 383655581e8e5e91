"""Graph queries on a captured network, for `rules`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trt_quant.simulator.network import Layer, Network

_TRANSPARENT = ("shuffle", "identity", "cast")


class Wiring:
    """A network, indexed by tensor name."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._readers: dict[Any, list[Layer]] = defaultdict(list)
        self._varying = set(network.inputs)
        for layer in network.layers:
            for name in layer.inputs:
                self._readers[name].append(layer)
        pending = list(network.inputs)
        while pending:
            found = {name for layer in self._readers[pending.pop()] for name in layer.outputs} - self._varying
            self._varying |= found
            pending += found

    def dtype(self, name: Any) -> str:
        return self._network.tensors[name].dtype

    def shape(self, name: Any) -> tuple[int, ...]:
        return self._network.tensors[name].shape or ()

    def count(self, name: Any) -> int:
        return math.prod(self.shape(name))

    def kind(self, name: Any) -> str:
        """Return the kind of the layer that computes the tensor."""
        return getattr(self._network.producer(name), "kind", "input")

    def is_constant(self, name: Any) -> bool:
        return name not in self._varying

    def origin(self, name: Any) -> Any:
        """Return the tensor as it was before any reshapes and casts."""
        while (layer := self._network.producer(name)) and layer.kind in _TRANSPARENT:
            name = layer.inputs[0]
        return name

    def readers(self, name: Any) -> Iterator[Layer]:
        """Yield the layers that use the tensor's values, looking through reshapes and casts."""
        for layer in self._readers[name]:
            if layer.kind in _TRANSPARENT:
                yield from self.readers(layer.outputs[0])
            elif layer.kind != "shape":
                yield layer

    def values(self, name: Any) -> Tensor | None:
        """Return the weights of the constant that the tensor comes from, if it comes from one."""
        layer = self._network.producer(self.origin(name))
        return layer.attributes.get("weights") if layer and layer.kind == "constant" else None

    def is_dynamic_scale(self, name: Any) -> bool:
        """Whether the tensor holds a dynamic quantize's block scales, dequantized or not."""
        layer = self._network.producer(name)
        return layer is not None and "dynamic_quantize" in (
            layer.kind,
            layer.kind == "dequantize" and self.kind(layer.inputs[0]),
        )

    def element(self, layer: Layer) -> str:
        """Return the quantized type of a quantize or dequantize."""
        return self.dtype(layer.outputs[0] if layer.kind == "quantize" else layer.inputs[0])

    def block(self, layer: Layer) -> tuple[int, ...] | None:
        """Return the extents that share a scale; None for scales per tensor or per channel."""
        data, scale = (self.shape(name) for name in layer.inputs[:2])
        if len(scale) < 2 or len(scale) != len(data):
            return None
        return tuple(-(-size // count) if size > 0 else 1 for size, count in zip(data, scale, strict=True))
