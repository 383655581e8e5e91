"""Where quantization pays in TensorRT. The quantizer, autoquant and the advice all read these rules.

`capabilities` says which kernels exist. This file says where a Q/DQ must stand to reach one, and for which
shapes that is worth it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

SMALLEST_WIDTH = 16
"""Tensor cores work on tiles of this many channels, and pad anything narrower."""

COMPUTE_BOUND_ROWS = 256
"""From about this many rows on, a matmul waits for arithmetic and no longer for its weight."""

KERNEL_SOURCE_BYTES = 135_000
"""What each distinct generated kernel adds to a TensorRT-RTX plan, at most."""

_LARGEST_FP8_WINDOW = 32
_FUSED_HEAD_SIZES = {"int8": (16, 32, 64), "fp8": tuple(range(32, 257, 16))}
_LONGEST_INT8_SEQUENCE = 512
_SHORTEST_FP8_SEQUENCE = 32

# By name, so that the rules hold for an exported graph and for a lowered one, and for in-place forms.
MOVES = frozenset(
    {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand"}
    | {"contiguous", "clone", "dropout", "getitem", "to_copy", "slice", "select", "alias"}
)
"""They leave each value as it is, so TensorRT carries a Q/DQ across them."""

_ACTIVATIONS = frozenset(
    {"relu", "relu6", "hardtanh", "clamp", "leaky_relu", "silu", "gelu", "hardswish", "sigmoid", "tanh"}
)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})


def output_axis(*, transposed: bool) -> int:
    """The axis of a weight's per-channel scales. Transposed convolutions and ``x @ w`` have inputs first."""
    return 1 if transposed else 0


def why_matmul_stays_float(inputs: int, outputs: int) -> str | None:
    if min(inputs, outputs) < SMALLEST_WIDTH:
        return f"a matmul from {inputs} to {outputs} features is too narrow for a low-precision kernel"
    return None


def why_convolution_stays_float(
    shape: Sequence[int], family: str, *, groups: int = 1, transposed: bool = False
) -> str | None:
    """`shape` is the weight's."""
    if groups > 1:
        return "a grouped convolution gains little or nothing from a low-precision kernel"
    inputs, outputs = shape[:2] if transposed else (shape[1], shape[0])
    if min(inputs, outputs) < SMALLEST_WIDTH + (family == "fp8"):
        return f"a convolution from {inputs} to {outputs} channels is too narrow for a low-precision kernel"
    if family == "fp8" and math.prod(shape[2:]) > _LARGEST_FP8_WINDOW:
        return f"TensorRT has no FP8 kernel for a window of more than {_LARGEST_FP8_WINDOW} values"
    return None


def why_attention_wont_fuse(family: str, head_size: int, sequence: int | None = None) -> str | None:
    """Without `sequence`, only what the model's weights fix is judged."""
    if head_size not in _FUSED_HEAD_SIZES.get(family, ()):
        return f"TensorRT has no fused {family.upper()} attention for heads of {head_size}"
    if sequence is not None and family == "int8" and sequence > _LONGEST_INT8_SEQUENCE:
        return f"INT8 attention fuses up to {_LONGEST_INT8_SEQUENCE} tokens, and there are {sequence}"
    if sequence is not None and family == "fp8" and sequence < _SHORTEST_FP8_SEQUENCE:
        return f"FP8 attention fuses from {_SHORTEST_FP8_SEQUENCE} tokens on, and there are {sequence}"
    return None


def operator_of(node: Any) -> str:
    """``relu`` for ``aten.relu_.default``."""
    is_call = getattr(node, "op", None) == "call_function"
    return getattr(node.target, "__name__", "").split(".")[0].strip("_") if is_call else ""


def selects_values(node: fx.Node) -> bool:
    """Concatenation and max pooling commute with a Q/DQ, so one scale on both sides costs nothing."""
    return operator_of(node) in ("cat", "concat", "concatenate") or "max_pool" in operator_of(node)


def averages_values(node: fx.Node) -> bool:
    """Average pooling runs in low precision only with a Q/DQ on both sides."""
    name = operator_of(node)
    return "avg_pool" in name or (name == "mean" and node.all_input_nodes[0].meta["val"].dim() > 3)


def tensor_users(node: fx.Node) -> list[fx.Node]:
    """Without those that only read its shape or check its type."""
    return [user for user in node.users if not operator_of(user).startswith(("sym_", "assert_"))]


def consumers(
    node: fx.Node, passes: Callable[[fx.Node], bool] = lambda _: False
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Who computes with the node's values, beyond `MOVES` and what `passes`: each operand with its user."""
    for user in tensor_users(node):
        if operator_of(user) in MOVES or passes(user):
            yield from consumers(user, passes)
        else:
            yield node, user


@dataclass(frozen=True)
class Residual:
    """TensorRT fuses `add` into `layer`, whose result stays in low precision only if `skip` is quantized."""

    add: fx.Node
    layer: fx.Node
    skip: fx.Node


class Dataflow:
    """`depths` has the nodes that depend on the inputs. The caller fills `layers` with the quantized ones."""

    def __init__(self, graph: fx.Graph, is_quantizer: Callable[[fx.Node], bool] = lambda _: False) -> None:
        self.layers: set[fx.Node] = set()
        self.depths: dict[fx.Node, int] = {}
        self._is_quantizer = is_quantizer
        for node in graph.nodes:
            before = [self.depths[argument] for argument in node.all_input_nodes if argument in self.depths]
            if before or node.op == "placeholder":
                self.depths[node] = max(before, default=0) + 1

    def activations(self, node: fx.Node) -> list[fx.Node]:
        """Its arguments that are neither constants nor sizes."""
        varying = (argument for argument in node.all_input_nodes if argument in self.depths)
        return [
            argument for argument in varying if isinstance(argument.meta.get("val"), Tensor | tuple | list)
        ]

    def layer_behind(self, node: fx.Node) -> fx.Node | None:
        """The quantized layer that this node fuses into, with any batch norm, bias and activation between."""
        while len(tensor_users(node)) == 1:
            if node in self.layers:
                return node
            name, before = operator_of(node), self.activations(node)
            if len(before) != 1 or not (name in MOVES | _ACTIVATIONS | _ARITHMETIC or "batch_norm" in name):
                break
            node = before[0]
        return None

    def residuals(self) -> Iterator[Residual]:
        for add in self.depths:
            operands = self.activations(add) if operator_of(add) == "add" else []
            if len(operands) != 2 or len({str(getattr(o.meta["val"], "shape", o)) for o in operands}) != 1:
                continue
            # Of two branches that both end in a layer, the shorter is the skip.
            for branch, skip in sorted((operands, operands[::-1]), key=lambda pair: -self.depths[pair[0]]):
                layer = self.layer_behind(branch)
                # A transformer's sum goes on to a norm in float, so rounding its skip would gain nothing.
                if layer is not None and ("conv" in operator_of(layer) or self._feeds_a_layer(add)):
                    yield Residual(add, layer, skip)
                    break

    def _feeds_a_layer(self, node: fx.Node) -> bool:
        found = consumers(node, lambda user: operator_of(user) in _ACTIVATIONS or self._is_quantizer(user))
        return any(user in self.layers for _, user in found)
