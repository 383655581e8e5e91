"""NVIDIA's rules for Q/DQ, gather and attention in standard TensorRT, as checks of a captured network.

TensorRT-RTX's builder accepts much that these rules exclude, so a build here says nothing about them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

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


_DOCS = "https://docs.nvidia.com/deeplearning/tensorrt/latest/"
_SCHEMES = _DOCS + "inference-library/quantized-types-schemes.html"
_EXPLICIT = _DOCS + "inference-library/quantized-types-explicit-quantization.html"
_QUANTIZE = _DOCS + "_static/operators/Quantize.html"
_DYNAMIC_QUANTIZE = _DOCS + "_static/operators/DynamicQuantize.html"
_ATTENTION = _DOCS + "_static/operators/Attention.html"
_FUSED_ATTENTION = _DOCS + "inference-library/transformers-fused-attention.html"
_HEADER = "https://github.com/NVIDIA/TensorRT/blob/v11.1/include/NvInfer.h"

_QDQ = ("quantize", "dequantize")
_FLOATS = ("float32", "float16", "bfloat16")
_PRODUCTS = ("matrix_multiply", "convolution", "deconvolution")
_OUR_FAULT = "This is a fault of trt_quant: please report it."

Test = Callable[[Wiring, Layer], bool]


@dataclass(frozen=True)
class Rule:
    """What must hold for each layer of these kinds, the page that says so, and what a user can change."""

    name: str
    kinds: tuple[str, ...]
    holds: Test
    statement: str
    source: str
    remedy: str


class Violation(NamedTuple):
    rule: Rule
    layer: Layer


RULES: list[Rule] = []


def find_violations(network: Network) -> list[Violation]:
    wiring = Wiring(network)
    return [
        Violation(rule, layer)
        for layer in network.layers
        for rule in RULES
        if layer.kind in rule.kinds and not rule.holds(wiring, layer)
    ]


def _rule(
    kinds: tuple[str, ...], statement: str, source: str, remedy: str = _OUR_FAULT
) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        RULES.append(Rule(test.__name__, kinds, test, statement, source, remedy))
        return test

    return register


@_rule(_QDQ, "a scale is a build-time constant, unless a dynamic quantize finds it", _QUANTIZE)
def constant_scale(net: Wiring, layer: Layer) -> bool:
    return net.is_constant(layer.inputs[1]) or net.is_dynamic_scale(layer.inputs[1])


@_rule(_QDQ, "scales are positive", _QUANTIZE)
def positive_scale(net: Wiring, layer: Layer) -> bool:
    values = net.values(layer.inputs[1])
    return values is None or net.dtype(layer.inputs[1]) not in _FLOATS or bool((values > 0).all())


@_rule(_QDQ, "quantization is symmetric, and its data is no scalar", _QUANTIZE)
def symmetric_tensor(net: Wiring, layer: Layer) -> bool:
    return not any(layer.inputs[2:]) and net.shape(layer.inputs[0]) != ()


@_rule(_QDQ, "a 16-bit scale has the type of the floats", _QUANTIZE)
def scale_type(net: Wiring, layer: Layer) -> bool:
    floats = layer.inputs[0] if layer.kind == "quantize" else layer.outputs[0]
    return net.dtype(layer.inputs[1]) in ("float32", "e8m0", net.dtype(floats))


@_rule(_QDQ, "an activation is INT8 or FP8 with one scale, unless a dynamic quantize makes it", _SCHEMES)
def activation_scales(net: Wiring, layer: Layer) -> bool:
    if net.is_constant(layer.inputs[0]) or net.kind(layer.inputs[0]) == "dynamic_quantize":
        return True
    return (
        net.element(layer) in ("int8", "fp8") and net.block(layer) is None and net.count(layer.inputs[1]) == 1
    )


@_rule(_QDQ, "blocks lie along one of the last two axes", _HEADER)
def block_axis(net: Wiring, layer: Layer) -> bool:
    block = net.block(layer) or ()
    return all(extent == 1 for extent in block[:-2]) and sum(extent > 1 for extent in block) <= 1


@_rule(_QDQ, "INT4 has blocks of 64 or 128", _SCHEMES, "Quantize in blocks of 64 or 128.")
def int4_blocks(net: Wiring, layer: Layer) -> bool:
    return net.element(layer) != "int4" or max(net.block(layer) or (0,)) in (64, 128)


@_rule(
    _QDQ,
    "8-bit scales are per tensor or per channel, except MXFP8's",
    _SCHEMES,
    "Use a scale for each channel.",
)
def eight_bit_blocks(net: Wiring, layer: Layer) -> bool:
    if net.element(layer) not in ("int8", "fp8") or (block := net.block(layer)) is None:
        return True
    return (net.element(layer), max(block), net.dtype(layer.inputs[1])) == ("fp8", 32, "e8m0")


@_rule(_QDQ, "FP4 has blocks of 16, with float or FP8 scales", _SCHEMES, "Use NVFP4.")
def fp4_blocks(net: Wiring, layer: Layer) -> bool:
    is_nvfp4 = max(net.block(layer) or (0,)) == 16 and net.dtype(layer.inputs[1]) in _FLOATS
    return net.element(layer) != "fp4" or is_nvfp4


@_rule(
    ("dequantize",),
    "a weight that meets no quantized activation is INT4, in a matmul",
    _EXPLICIT,
    "Quantize the activations too, or use INT4 on linear layers alone.",
)
def weight_only(net: Wiring, layer: Layer) -> bool:
    def is_documented(reader: Layer) -> bool:
        if reader.kind in _PRODUCTS and all(
            net.kind(net.origin(x)) == "dequantize" for x in reader.inputs[:2]
        ):
            return True
        # The first of NVFP4's two dequantizes makes the second one's scales.
        return reader.kind in _QDQ or (reader.kind == "matrix_multiply" and net.element(layer) == "int4")

    return not net.is_constant(layer.inputs[0]) or all(map(is_documented, net.readers(layer.outputs[0])))


@_rule(
    ("dynamic_quantize",), "a dynamic quantize makes NVFP4 or MXFP8", _DYNAMIC_QUANTIZE, "Use NVFP4 or MXFP8."
)
def dynamic_format(net: Wiring, layer: Layer) -> bool:
    format = net.dtype(layer.outputs[0]), layer.attributes["block_size"], net.dtype(layer.outputs[1])
    return format in (("fp4", 16, "fp8"), ("fp8", 32, "e8m0"))


@_rule(
    ("dynamic_quantize",),
    "a dynamic quantize takes rank 2 or 3, whole blocks along one of the last two axes, and a constant scale",
    _DYNAMIC_QUANTIZE,
)
def dynamic_operands(net: Wiring, layer: Layer) -> bool:
    shape, axis = net.shape(layer.inputs[0]), layer.attributes["axis"]
    if len(shape) not in (2, 3) or axis % len(shape) < len(shape) - 2:
        return False
    is_whole = shape[axis] > 0 and shape[axis] % layer.attributes["block_size"] == 0
    return is_whole and all(
        net.is_constant(scale) and net.count(scale) == 1 for scale in layer.inputs[1:] if scale
    )


@_rule(("gather",), "indices are INT32 or INT64, and not negative on an axis whose size varies", _HEADER)
def gather_indices(net: Wiring, layer: Layer) -> bool:
    indices, varying = net.values(layer.inputs[1]), layer.attributes.get("dynamic_axes", ())
    if net.dtype(layer.inputs[1]) not in ("int32", "int64"):
        return False
    if indices is None or not varying:
        return True
    if layer.attributes["mode"] != "nd":
        return layer.attributes["axis"] not in varying or bool((indices >= 0).all())
    columns = enumerate(
        indices.reshape(net.shape(layer.inputs[1])).unbind(-1), layer.attributes["num_elementwise_dims"]
    )
    return all(axis not in varying or bool((column >= 0).all()) for axis, column in columns)


@_rule(
    ("attention",), "query, key and value have rank 4 and one float type, and share heads evenly", _ATTENTION
)
def attention_operands(net: Wiring, layer: Layer) -> bool:
    query, key, value = shapes = [net.shape(name) for name in layer.inputs[:3]]
    types = {net.dtype(name) for name in layer.inputs[:3]}
    if {len(shape) for shape in shapes} != {4} or len(types) != 1 or not types <= set(_FLOATS):
        return False
    return key[1] == value[1] and query[1] % key[1] == 0


@_rule(
    ("attention",),
    "a mask has rank 4, is boolean or of the query's type, and excludes the causal flag",
    _ATTENTION,
)
def attention_mask(net: Wiring, layer: Layer) -> bool:
    if (mask := [*layer.inputs, None][3]) is None:
        return True
    fits = len(net.shape(mask)) == 4 and net.dtype(mask) in ("bool", net.dtype(layer.inputs[0]))
    return fits and layer.attributes["causal_kind"] == "none"


@_rule(("attention",), "a quantized softmax has a constant scale, and quantized operands", _FUSED_ATTENTION)
def attention_quantization(net: Wiring, layer: Layer) -> bool:
    if (scale := [*layer.inputs, None, None][4]) is None:
        return True
    return net.is_constant(scale) and all(net.kind(name) == "dequantize" for name in layer.inputs[:3])
