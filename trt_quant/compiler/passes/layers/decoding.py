"""Gives a layer a second form for the decoding profile, over the same weight: a product and a sum.

    matmul(x, w)  ->  join_forms(matmul(x, w), gemv(while_decoding(x), w))

The builder fuses any dequantize, and a gather of experts, into that. It uses no tensor cores, and may read
the weight once for each row, so it is only for a few rows, and where a matmul would write the weight out.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch import fx

from trt_quant.compiler.export.exporting import Exported
from trt_quant.compiler.export.shapes import SymbolRanges
from trt_quant.compiler.options import Options
from trt_quant.ir.custom_ops import GEMV, JOIN_FORMS, WHILE_DECODING
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.marks import mark
from trt_quant.targets import limits


@dataclass(frozen=True)
class Decoding:
    """The decoding profile of a graph.

    Attributes:
        token_input: The input whose last axis counts the new tokens. That is 1 in this profile alone.
        ranges: The sizes in this profile.
        changes: What the user must change before any layer can have the second form.
    """

    graph: Graph
    token_input: fx.Node
    ranges: SymbolRanges
    changes: tuple[str, ...]

    @classmethod
    def of(
        cls, graph: Graph, exported: Exported, options: Options, *, can_build: bool = True
    ) -> Decoding | None:
        """Return None unless the graph is a decoding step."""
        if not options.token_inputs:
            return None
        (tokens,) = (
            one for one in graph.fx.find_nodes(op="placeholder") if one.name == options.token_inputs[0]
        )
        obstacles = {
            # NVIDIA documents standard TensorRT's weight-only kernels for a matmul alone.
            "build with TensorRT-RTX, if the GPU is an RTX one": not options.toolchain.rtx,
            "leave gemv on": not options.gemv,
            "leave no layer to PyTorch": leaves_layers_to_torch(options),
            "try another version of TensorRT-RTX, as this one fails on that form": not can_build,
            # Prefill would have one length, which TensorRT would then fix for decoding too.
            "raise max_length": exported.ranges.spec("", fake_of(tokens)).max_shape[-1] <= 2,
        }
        return cls(graph, tokens, exported.profiles[-1], tuple(filter(obstacles.get, obstacles)))

    def has_one_row(self, rows: fx.Node) -> bool:
        return self.ranges.spec("", fake_of(rows)).max_shape[0] == 1

    def admits_gemv(self, layer: fx.Node, rows: fx.Node, most: int = limits.GEMV_ROWS) -> bool:
        """Whether the matmul `layer` can have the second form. If not, mark it with what would allow that."""
        spec = self.ranges.spec("", fake_of(rows))
        for_one_sequence, for_all = spec.min_shape[0], spec.max_shape[0]
        # Such rows are not the new tokens. Latent attention, for one, projects its whole cache.
        if isinstance(fake_of(rows).shape[0], int) or not 0 < for_one_sequence <= most:
            return False
        changes = (*self.changes, *[f"lower max_batch to {most // for_one_sequence}"] * (for_all > most))
        mark(layer, for_gemv=changes)
        return not changes

    def only(self, values: fx.Node) -> fx.Node:
        """Return the values with no rows in prefill."""
        return self.graph.call(WHILE_DECODING, values, self._tokens())

    def add_gemv(self, prefilled: fx.Node, rows: fx.Node, weights: fx.Node) -> tuple[fx.Node, fx.Node]:
        """Add the second form of the product `prefilled`. Returns it, and the result of either."""
        graph = self.graph
        layer = graph.call(GEMV, self.only(rows), weights)
        decoded = graph.cast(layer, fake_of(prefilled).dtype)
        return layer, graph.call(JOIN_FORMS, prefilled, decoded, self._tokens())

    def _tokens(self) -> fx.Node:
        return self.graph.sizes(self.token_input)[-1]


def leaves_layers_to_torch(options: Options) -> bool:
    """Whether the user may have named a layer for PyTorch, which must then stay the call that they named."""
    named = options.upstream.torch_executed_ops
    return bool(options.torch_modules) or any(re.search("conv|linear", str(name)) for name in named)


def joins_a_recurrence(join: fx.Node) -> bool:
    """Whether the export made it. A layer's second form loses its rows before its product, and not after."""
    return join.all_input_nodes[1].target is WHILE_DECODING


def keep_first_forms(graph: Graph) -> None:
    """Let each recurrence decode in the form of its prefill."""
    for join in graph.calls(JOIN_FORMS):
        graph.replace(join, join.args[0])
    graph.remove_unused()


def second_forms(graph: Graph) -> set[fx.Node]:
    """Return the calls that have no rows in prefill."""
    found = set(graph.calls(WHILE_DECODING))
    for node in graph.calls():
        if node.target is not JOIN_FORMS and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
