"""Pads weights to the number of outputs that the builder wants."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from trt_quant.compiler.passes.layers.operands import MergedLayer
from trt_quant.ir.graph import Graph, fake_of, named_arguments
from trt_quant.ir.operators import aten
from trt_quant.ir.weights import add_weight, read_weight, rearranged
from trt_quant.targets.quirks import Quirk

_ROW_ALIGNMENT = 16


def align_outputs(graph: Graph, quirks: frozenset[Quirk]) -> dict[fx.Node, list[MergedLayer]]:
    """Pad the weights that the builder would pad: a tied embedding, or an odd number of packed rows.

        linear(x, w)  ->  linear(x, pad(w))[..., :n]

    The builder would store the embedding twice, or launch a separate dequantize kernel.
    Returns the original of each padded layer that has a packed weight.
    """
    parts = {}
    for table in dict.fromkeys(node.args[1] for node in graph.calls(aten.linear.default)):
        assert isinstance(table, fx.Node)
        heads = [user for user in table.users if user.target is aten.linear.default and user.args[1] is table]
        others = [user.target for user in table.users if user not in heads]
        rows, weight = fake_of(table).shape[0], read_weight(graph, table)
        if (
            not (weight or graph.is_constant(table))
            or fake_of(table).dim() != 2
            or set(others) - {aten.embedding.default}
        ):
            continue
        is_copied = Quirk.COPIED_TABLE in quirks and others and rows % _ROW_ALIGNMENT
        if not is_copied and not (Quirk.ODD_OUTPUTS in quirks and weight and rows > 1 and rows % 2):
            continue
        padding = -rows % _ROW_ALIGNMENT
        repeat_last_row = operator.itemgetter(torch.arange(rows + padding).clamp(max=rows - 1))
        padded = rearranged(weight, repeat_last_row) if weight else repeat_last_row(graph.value(table))
        if padded is None:
            continue
        with graph.before(table):
            graph.replace(
                table, graph.constant(padded) if isinstance(padded, Tensor) else add_weight(graph, padded)
            )
        for head in heads:
            values, aligned, bias = named_arguments(head).values()
            with graph.before(head):
                if bias is not None and fake_of(bias).shape[-1:] == (rows,):  # Any other one broadcasts.
                    bias = graph.call(aten.constant_pad_nd.default, bias, [0, padding], 0.0)
                result = graph.call(aten.linear.default, values, aligned, bias)
                if weight:
                    parts[result] = [MergedLayer.of(head, weight)]
                graph.replace(head, graph.call(aten.slice.Tensor, result, fake_of(result).dim() - 1, 0, rows))
    return parts
