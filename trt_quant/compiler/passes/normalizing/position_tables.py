"""Computes FP64 tables of sines and cosines in FP32, as accurately as FP32 holds them.

Models such as Flux use FP64 only because a large angle loses its fraction. They round the table afterwards.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.islands import islands
from trt_quant.ir.operators import GATHERS, MOVES, SPLITS, aten, operator_of
from trt_quant.ir.tracing import inline

_TABLE_MOVES = MOVES | SPLITS | GATHERS | {"index_select", "repeat"}
_WAVES = ("sin", "cos")
# What rotates a pair of features by the table's angle, or reads the table's shape.
_ROTATING = {"mul", "add", "sub", "neg", "sym_size", "arange", "full"}
# A position below 2**12 times a number of 12 bits is exact in FP32.
_LEADING_BITS = 12


def narrow_position_tables(graph: Graph) -> None:
    """cos(positions.double() * frequencies).float()  ->  cos(2 * pi * fraction of the turns)"""
    for island in list(islands(graph, lambda dtype: dtype == torch.float64)):
        angles = [node for node in island if _is_angle(graph, node)]
        if not _is_position_table(graph, island, angles):
            continue
        frequencies = {node: graph.value(_factors(graph, node)[1]) for node in angles}
        for node in island:
            _narrow(graph, node)
        for node in angles:
            with graph.before(node):
                positions = graph.cast(_factors(graph, node)[0], torch.float32)
                graph.replace(node, inline(graph, _reduced_angles, positions, *_turns(frequencies[node])))
    graph.remove_unused()


def _is_position_table(graph: Graph, island: list[fx.Node], angles: list[fx.Node]) -> bool:
    calls = [node for node in island if not graph.is_constant(node)]
    if any(operator_of(node) not in {*_TABLE_MOVES, *_ROTATING, *_WAVES} for node in calls):
        return False
    results = (fake for node in calls if isinstance(fake := fake_of(node), Tensor))
    if not all(fake.is_floating_point() for fake in results):
        return False
    waves = [node for node in calls if operator_of(node) in _WAVES]
    if waves:
        return all(_origins(wave.args[0]) <= set(angles) for wave in waves)
    tables = [graph.value(node) for node in island if graph.is_constant(node)]
    return bool(tables) and all(table.dim() > 1 and table.abs().max() <= 1 for table in tables)


def _origins(node: fx.Node) -> set[fx.Node]:
    sources = [one for one in node.all_input_nodes if getattr(fake_of(one), "dtype", None) == torch.float64]
    return set().union(*map(_origins, sources)) if operator_of(node) in _TABLE_MOVES and sources else {node}


def _is_angle(graph: Graph, node: fx.Node) -> bool:
    """Whether it multiplies by constant frequencies, and only sines and cosines are taken of it."""

    def ends_in_waves(value: fx.Node) -> bool:
        names = {user: operator_of(user) for user in value.users}
        return all(
            name in (*_WAVES, "sym_size") or (name in _TABLE_MOVES and ends_in_waves(user))
            for user, name in names.items()
        )

    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return False
    positions, frequencies = _factors(graph, node)
    return graph.is_constant(frequencies) and isinstance(fake_of(positions), Tensor) and ends_in_waves(node)


def _factors(graph: Graph, product: fx.Node) -> list[Any]:
    return sorted(product.args, key=graph.is_constant)


def _narrow(graph: Graph, node: fx.Node) -> None:
    def narrowed(item: Any) -> Any:
        if isinstance(item, Tensor) and item.dtype == torch.float64:
            return item.float()
        return torch.float32 if item is torch.float64 else item

    if graph.is_constant(node):
        graph.constants[node.target] = narrowed(graph.value(node))
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), narrowed)
    with graph.fake_mode:
        node.meta["val"] = map_aggregate(fake_of(node), narrowed)


def _turns(frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Return the frequencies in turns, as their leading bits and the rest."""
    turns = frequencies.double() / math.tau
    mantissa, exponent = torch.frexp(turns)
    leading = torch.ldexp((mantissa * 2**_LEADING_BITS).round(), exponent - _LEADING_BITS)
    return leading.float(), (turns - leading).float()


def _reduced_angles(positions: Tensor, leading: Tensor, rest: Tensor) -> Tensor:
    turns = positions * leading
    return (turns - turns.round() + positions * rest) * math.tau
