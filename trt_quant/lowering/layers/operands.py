"""Finds out how a layer's operands are quantized, and records what became of the layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from trt_quant import capabilities
from trt_quant.capabilities import Mode, Operation
from trt_quant.exporting.shapes import ShapeRanges
from trt_quant.formats import Format, PackedWeight
from trt_quant.formats.noise import estimate_sqnr_db
from trt_quant.lowering.graph import Graph, aten, fake_of, module_path, named_arguments
from trt_quant.lowering.quantizer import EMULATED, Quantizer
from trt_quant.lowering.storage import Storage
from trt_quant.lowering.weights import read_weight
from trt_quant.report.layer import Layer
from trt_quant.targets import Toolchain

LAYER = "layer"
"""The key in `Node.meta` of a layer's entry in the report."""

DIRECT = "direct"
"""A key in `Node.meta`: nothing may come between this layer and the dequantizes of its operands."""

_VIEWS = (
    aten.reshape.default,
    aten.permute.default,
    aten.expand.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.slice.Tensor,
    aten.select.int,
)
_COPIES = (
    aten.cat.default,
    aten.index.Tensor,
    aten.flip.default,
    aten.slice_scatter.default,
    aten.copy.default,
)
_SEEN_THROUGH_BY_THE_BUILDER = (
    *_COPIES,
    aten.relu.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten._to_copy.default,
    aten.constant_pad_nd.default,
)


def is_movement(node: fx.Node) -> bool:
    """Whether it gives the same result before a per-tensor quantizer as after it."""
    if node.target is aten.constant_pad_nd.default:
        return bool(named_arguments(node)["value"] == 0)
    return node.target in _VIEWS or str(node.target).startswith(
        ("aten.reflection_pad", "aten.replication_pad")
    )


@dataclass(frozen=True)
class Operand:
    """An operand, and the quantizer or packed weight that it comes from.

    Attributes:
        views: The nodes between that origin and the layer, which only move data.
        requantized: For a weight that is rounded again at run time, the format of that.
    """

    node: fx.Node
    quantizer: Quantizer | None = None
    weight: PackedWeight | None = None
    views: tuple[fx.Node, ...] = ()
    requantized: Format | None = None

    @property
    def format(self) -> Format | None:
        origin = self.weight or self.quantizer
        return None if origin is None else origin.format

    @property
    def is_in_reach(self) -> bool:
        """Whether its Q/DQ can stand right before the layer."""
        movable = self.quantizer is not None and self.quantizer.format.is_per_tensor
        return not self.views or (movable and self.weight is None)

    def describe(self) -> str | None:
        if self.format is None:
            return None
        text = self.format.describe(activation=self.weight is None)
        return f"{text}, then {self.requantized.describe()}" if self.requantized else text


@dataclass(frozen=True)
class Context:
    graph: Graph
    toolchain: Toolchain
    storage: Storage
    ranges: ShapeRanges

    def operand(self, node: Any) -> Operand:
        origin = node
        views: list[fx.Node] = []
        while is_movement(origin):
            views.insert(0, origin)
            origin = origin.args[0]
        quantizer = Quantizer.of(self.graph, origin)
        if quantizer and (weight := read_weight(self.graph, quantizer.input)):
            return Operand(node, quantizer, weight, tuple(views), quantizer.format)
        return Operand(node, quantizer, read_weight(self.graph, origin), tuple(views))

    def unquantized(self, operand: Operand) -> fx.Node:
        """What the layer would get without the operand's quantizer."""
        assert operand.quantizer is not None
        values = operand.quantizer.input
        for view in operand.views:
            values = self.graph.call(view.target, values, *view.args[1:], **view.kwargs)
        return values

    def adjacent(self, operand: Operand) -> fx.Node:
        """The operand, with its quantizer last."""
        assert operand.quantizer is not None
        return operand.quantizer.again(self.unquantized(operand)).node

    def in_float(self, operand: Operand) -> fx.Node:
        """The operand, with no Q/DQ that the builder would try to fuse into the layer, and fail."""
        if operand.quantizer is not None and operand.is_in_reach and operand.weight is None:
            return operand.quantizer.again(self.unquantized(operand), emulated=True).node
        for quantizer in self._quantizers_behind(operand.node, _SEEN_THROUGH_BY_THE_BUILDER):
            quantizer.node.meta[EMULATED] = True
        return operand.node

    def _quantizers_behind(self, node: fx.Node, through: tuple[Any, ...]) -> list[Quantizer]:
        found, pending, seen = [], [node], {node}
        while pending:
            current = pending.pop()
            if quantizer := Quantizer.of(self.graph, current):
                found.append(quantizer)
            elif is_movement(current) or current.target in through:
                pending += [argument for argument in current.all_input_nodes if argument not in seen]
                seen.update(current.all_input_nodes)
        return found

    def judge(self, operation: Operation, first: Operand, second: Operand) -> tuple[Mode, str | None]:
        if first.weight is not None and second.weight is None:
            mode, _ = capabilities.judge(operation, second.format, first.format, self.toolchain)
            return (mode, None) if mode == "weight_only" else ("emulated", "the weight is the left operand")
        is_weight = second.weight is not None
        mode, reason = capabilities.judge(
            operation, first.format, second.format, self.toolchain, other_is_weight=is_weight
        )
        if mode == "weight_only" and self._quantizers_behind(first.node, _COPIES):
            return "emulated", "the input is put together after it was quantized"
        if mode == "native" and not (first.is_in_reach and second.is_in_reach):
            return "emulated", "a reshape stands between the layer and an operand with several scales"
        if mode == "native" and (second.requantized or first.weight):
            return "emulated", "a weight is rounded again at run time"
        return mode, reason

    def record(
        self,
        layer: fx.Node,
        kind: str,
        verdict: tuple[Mode, str | None],
        operands: tuple[Operand | None, Operand],
        multiplied: Sequence[Any],
    ) -> None:
        """`multiplied` are the sizes whose product is the number of multiply-adds."""
        first, second = operands
        held = next((o for o in (second, first) if o and (o.weight or self.graph.is_constant(o.node))), None)
        weight_bytes = 0
        if held is not None:
            weight_bytes = held.weight.nbytes if held.weight else self.graph.value(held.node).nbytes
        layer.meta[LAYER] = Layer(
            name=module_path(layer),
            kind=kind,
            mode=verdict[0],
            reason=verdict[1],
            input_format=(first.describe() or _type_name(first.node)) if first else None,
            weight_format=second.describe() or _type_name(second.node),
            weight_bytes=weight_bytes,
            multiply_adds=math.prod(self.ranges.usual(size) for size in multiplied),
            weight_sqnr_db=estimate_sqnr_db(held.weight) if held and held.weight else None,
        )


def _type_name(node: fx.Node) -> str:
    return str(fake_of(node).dtype).removeprefix("torch.")
