"""Embedding tables. What a dequantize can't do is done on the rows that were picked, not on the table."""

from __future__ import annotations

from typing import Any

from torch import fx

from trt_quant.lowering.graph import aten, fake_of
from trt_quant.lowering.layers.operands import Context
from trt_quant.lowering.storage import finish_rows
from trt_quant.lowering.tracing import inline


def arrange_embedding(context: Context, node: fx.Node) -> None:
    graph = context.graph
    table, indices = context.operand(node.args[0]), node.args[1]
    layer = node
    if table.weight is not None and not table.views and not table.requantized:
        stored = context.storage.store(table.node)

        def pick(rows: Any) -> Any:
            return None if rows is None else graph.call(aten.embedding.default, rows, indices)

        layer = pick(stored.add_codes(graph, fake_of(node).dtype))
        graph.replace(
            node, inline(graph, finish_rows, layer, pick(stored.factor), pick(stored.offset), stored.columns)
        )
    context.record(layer, "embedding", ("weight_only" if table.weight else "float", None), (None, table), [0])
