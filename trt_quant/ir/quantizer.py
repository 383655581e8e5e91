"""A uniform view of the nodes that quantize an activation, whichever operator they call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trt_quant.formats import Format
from trt_quant.formats.ops import FAKE_QUANTIZE
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.marks import Adopted, FindScale, mark, marks
from trt_quant.ir.tracing import inline


def add_quantizer(
    graph: Graph, values: Any, scale: Any, zero_point: Any, format: Format, dtype: torch.dtype | None = None
) -> fx.Node:
    return graph.call(FAKE_QUANTIZE, values, scale, zero_point, format.encode(), dtype)


def adopt(node: fx.Node, format: Format, find_scale: FindScale) -> None:
    """Keep a source's operator that has a converter. `find_scale` gets its second argument."""
    mark(node, adopted=Adopted(format, find_scale))


@dataclass(frozen=True)
class Quantizer:
    graph: Graph
    node: fx.Node
    format: Format

    @staticmethod
    def of(graph: Graph, node: Any) -> Quantizer | None:
        if getattr(node, "target", None) is FAKE_QUANTIZE:
            return Quantizer(graph, node, Format.decode(node.args[3]))
        if adopted := marks(node).adopted:
            return Quantizer(graph, node, adopted.format)
        return None

    @property
    def input(self) -> fx.Node:
        return self.node.args[0]

    @property
    def is_adopted(self) -> bool:
        return marks(self.node).adopted is not None

    @property
    def zero_point(self) -> fx.Node | None:
        return None if self.is_adopted else self.node.args[2]

    @property
    def dtype(self) -> torch.dtype:
        return fake_of(self.node).dtype

    def scale(self) -> Any:
        """Return the node of the FP32 scale, adding it if need be; None if there is no scale."""
        if (adopted := marks(self.node).adopted) is None:
            return self.node.args[1]
        return inline(self.graph, adopted.find_scale, self.node.args[1], self.format)

    def rounds_like(self, other: Quantizer) -> bool:
        """Whether both have the same format, scale and zero point."""

        def is_same(first: Any, second: Any) -> bool:
            are_stored = all(one is not None and self.graph.is_constant(one) for one in (first, second))
            return first is second or (are_stored and torch.equal(*self.graph.value((first, second))))

        pairs = (self.node.args[1], other.node.args[1]), (self.zero_point, other.zero_point)
        return (self.format, self.node.target) == (other.format, other.node.target) and all(
            is_same(*p) for p in pairs
        )

    def again(self, values: fx.Node, *, emulated: bool = False) -> Quantizer:
        """Add the same quantizer on other values, at the insertion point."""
        node = self.graph.call(self.node.target, values, *self.node.args[1:])
        node.meta["nn_module_stack"] = self.node.meta.get("nn_module_stack")
        mark(node, adopted=marks(self.node).adopted, emulated=emulated)
        return Quantizer(self.graph, node, self.format)

    def make_canonical(self) -> None:
        """Replace a source's operator with ours, which runs without that library."""
        with self.graph.before(self.node):
            canonical = add_quantizer(self.graph, self.input, self.scale(), None, self.format)
        mark(canonical, emulated=marks(self.node).emulated)
        self.graph.replace(self.node, canonical)


def quantizers(graph: Graph) -> list[Quantizer]:
    return [quantizer for node in graph.calls() if (quantizer := Quantizer.of(graph, node))]
