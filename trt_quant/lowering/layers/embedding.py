"""Embedding tables. What a dequantize can't do is done on the rows that were picked, not on the table."""

from __future__ import annotations

from typing import Any

from torch import fx

from trt_quant.lowering.graph import Graph, aten, fake_of
from trt_quant.lowering.layers.operands import Context
from trt_quant.lowering.storage import finish_rows
from trt_quant.lowering.tracing import inline


def arrange_embedding(context: Context, node: fx.Node) -> None:
    graph = context.graph
    table, indices = context.operand(node.args[0]), node.args[1]
    layer = node
    if table.weight is not None and not table.views and not table.requantized:
        stored = context.storage.store_table(table.node)

        def pick(rows: Any) -> Any:
            return None if rows is None else graph.call(aten.embedding.default, rows, indices)

        codes = stored.add_codes(graph, fake_of(node).dtype)
        layer = _pick_columns(graph, codes, indices) if stored.transposed else pick(codes)
        graph.replace(
            node, inline(graph, finish_rows, layer, pick(stored.factor), pick(stored.offset), stored.columns)
        )
    context.record(layer, "embedding", ("weight_only" if table.weight else "float", None), (None, table), [0])


def _pick_columns(graph: Graph, table: fx.Node, indices: Any) -> fx.Node:
    columns = graph.call(aten.index_select.default, table, 1, graph.reshape(indices, [-1]))
    rows = graph.call(aten.permute.default, columns, [1, 0])
    return graph.reshape(rows, [*graph.sizes(indices), fake_of(table).shape[0]])
