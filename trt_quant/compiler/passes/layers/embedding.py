"""Rewrites quantized embedding lookups, so that only the gathered rows are dequantized."""

from __future__ import annotations

from typing import Any

from torch import fx

from trt_quant.compiler.passes.layers.operands import LayerContext
from trt_quant.compiler.passes.layers.storage import finish_rows
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.operators import aten
from trt_quant.ir.tracing import inline
from trt_quant.report.reasons import Verdict


def arrange_embedding(context: LayerContext, node: fx.Node) -> None:
    graph = context.graph
    table, indices = context.operand(node.args[0]), node.args[1]
    layer = node
    if table.weight is not None and not table.views and not table.requantized:
        stored = context.storage.store_table(table.node)

        def pick(rows: Any) -> Any:
            return None if rows is None else graph.call(aten.embedding.default, rows, indices)

        codes = stored.add_codes(graph, fake_of(node).dtype)
        layer, rows = _pick_columns(graph, codes, indices) if stored.transposed else [pick(codes)] * 2
        graph.replace(
            node, inline(graph, finish_rows, rows, pick(stored.factor), pick(stored.offset), stored.columns)
        )
    context.record(
        layer, "embedding", Verdict("weight_only" if table.weight else "float"), (None, table), [0]
    )


def _pick_columns(graph: Graph, table: fx.Node, indices: Any) -> tuple[fx.Node, fx.Node]:
    """Return the gather, and its result in the shape of an embedding's."""
    columns = graph.call(aten.index_select.default, table, 1, graph.reshape(indices, [-1]))
    rows = graph.call(aten.permute.default, columns, [1, 0])
    return columns, graph.reshape(rows, [*graph.sizes(indices), fake_of(table).shape[0]])
