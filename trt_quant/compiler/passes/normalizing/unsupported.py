"""Rewrites the tensors that TensorRT lacks: complex, FP64 and empty ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from trt_quant.ir.graph import Graph, fake_of, is_empty, is_foldable, named_arguments
from trt_quant.ir.operators import GATHERS, MOVES, SPLITS, aten, is_view, operator_of
from trt_quant.ir.tracing import inline

Pair = tuple[Any, Any]

_CASTS = ("to", "to_copy")
_MOVING = (MOVES | SPLITS | {"cat", "index", "index_select"}) - {"view", "dropout", *_CASTS}

_TABLE_MOVES = MOVES | SPLITS | GATHERS | {"index_select", "repeat"}
_WAVES = ("sin", "cos")
# What rotates a pair of features by the table's angle, or reads the table's shape.
_ROTATING = {"mul", "add", "sub", "neg", "sym_size", "arange", "full"}
# A position below 2**12 times a number of 12 bits is exact in FP32.
_LEADING_BITS = 12


def _islands(graph: Graph, is_foreign: Callable[[torch.dtype], bool]) -> Iterator[list[fx.Node]]:
    """Yield each connected set of nodes with such values, and of the calls that read them, in order."""

    def holds_it(node: fx.Node) -> bool:
        return any(isinstance(f, Tensor) and is_foreign(f.dtype) for f in pytree.tree_leaves(fake_of(node)))

    members, seen = [node for node in graph.fx.nodes if holds_it(node)], set()
    foreign = set(members)
    for first in members:
        island, pending = set(), [first]
        while pending:
            if (node := pending.pop()) not in island and node not in seen:
                island.add(node)
                pending += [n for n in node.all_input_nodes if n in foreign]
                pending += list(node.users) if node in foreign else []
        seen |= island
        if island:
            yield sorted(island)


def split_complex(graph: Graph) -> None:
    """view_as_real(view_as_complex(x) * polar(r, a))  ->  stack([x0 * c - x1 * s, x0 * s + x1 * c], -1)"""
    for island in list(_islands(graph, lambda dtype: dtype.is_complex)):
        if not all(_can_split(graph, node) for node in island):
            continue
        pairs: dict[fx.Node, Pair] = {}
        for node in island:
            with graph.before(node):
                if node.target is aten.view_as_real.default:
                    graph.replace(node, inline(graph, _interleaved, *pairs[node.args[0]]))
                elif operator_of(node) == "sym_size":
                    node.update_arg(0, pairs[node.args[0]][0])
                else:
                    pairs[node] = _split(graph, node, pairs)
    graph.remove_unused()


def _can_split(graph: Graph, node: fx.Node) -> bool:
    name = operator_of(node)
    if name in _CASTS:
        return bool(fake_of(node).dtype == fake_of(node.args[0]).dtype)
    if name in ("mul", "cat"):
        operands = fake_of(node.args[0] if name == "cat" else node.args)
        return all(_is_complex(one) or (name == "mul" and not isinstance(one, complex)) for one in operands)
    is_known = name in (*_MOVING, "view_as_complex", "view_as_real", "polar", "sym_size")
    return is_known or is_view(node) or graph.is_constant(node)


def _is_complex(fake: Any) -> bool:
    return isinstance(fake, Tensor) and fake.is_complex()


def _split(graph: Graph, node: fx.Node, pairs: dict[fx.Node, Pair]) -> Pair:
    name = operator_of(node)
    if graph.is_constant(node):
        value = graph.value(node).resolve_conj()
        return graph.constant(value.real.contiguous()), graph.constant(value.imag.contiguous())
    if name == "view_as_complex":
        return graph.call(aten.select.int, node.args[0], -1, 0), graph.call(
            aten.select.int, node.args[0], -1, 1
        )
    if name == "polar":
        return inline(graph, _polar, *node.args)
    if name in _CASTS:
        return pairs[node.args[0]]
    if name == "mul" and all(isinstance(one, fx.Node) and one in pairs for one in node.args):
        return inline(graph, _product, *pairs[node.args[0]], *pairs[node.args[1]])

    def of_part(part: int) -> Any:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda one: pairs[one][part] if one in pairs else one
        )
        return graph.call(aten.reshape.default if name == "view" else node.target, *args, **kwargs)

    return of_part(0), of_part(1)


def _polar(length: Tensor, angle: Tensor) -> Pair:
    return length * angle.cos(), length * angle.sin()


def _product(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    return a * c - b * d, a * d + b * c


def _interleaved(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.stack([real, imaginary], -1)


def narrow_position_tables(graph: Graph) -> None:
    """cos(positions.double() * frequencies).float()  ->  cos(2 * pi * fraction of the turns)

    Models such as Flux use FP64 only because a large angle loses its fraction, and cast the table afterwards.
    """
    for island in list(_islands(graph, lambda dtype: dtype == torch.float64)):
        angles = [node for node in island if _is_angle(graph, node)]
        if not _is_position_table(graph, island, angles):
            continue
        frequencies = {node: graph.value(_factors(graph, node)[1]) for node in angles}
        graph.retype(island, torch.float64, torch.float32)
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


def _turns(frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Return the frequencies in turns, as their leading bits and the rest."""
    turns = frequencies.double() / math.tau
    mantissa, exponent = torch.frexp(turns)
    leading = torch.ldexp((mantissa * 2**_LEADING_BITS).round(), exponent - _LEADING_BITS)
    return leading.float(), (turns - leading).float()


def _reduced_angles(positions: Tensor, leading: Tensor, rest: Tensor) -> Tensor:
    turns = positions * leading
    return (turns - turns.round() + positions * rest) * math.tau


def remove_empty_tensors(graph: Graph) -> None:
    """Leave empty parts out of a concatenation, and make a constant of each empty result of a fixed shape.

    cat([rotated, x[..., 64:64]], -1)  ->  rotated
    """
    for node in graph.calls():
        fake = fake_of(node)
        if is_empty(fake) and is_foldable(node.target) and all(isinstance(size, int) for size in fake.shape):
            with graph.before(node):
                graph.replace(node, graph.constant(torch.empty(fake.shape, dtype=fake.dtype)))
        elif node.target is aten.cat.default and not is_empty(fake):
            parts, dim = named_arguments(node).values()
            kept = [part for part in parts if not is_empty(fake_of(part))]
            if len(kept) < len(parts):
                with graph.before(node):
                    kept = [graph.cast(part, fake.dtype) for part in kept]
                    graph.replace(node, kept[0] if len(kept) == 1 else graph.call(node.target, kept, dim))
    graph.remove_unused()


def truncate_double(graph: Graph) -> None:
    """Compute FP64 in FP32. The model's inputs and outputs keep their types.

    x: float64 -> sin -> float64  becomes  x: float64 -> float32 -> sin -> float64
    """
    output = graph.fx.output_node()
    fp64_outputs = [
        node for node in output.all_input_nodes if getattr(fake_of(node), "dtype", None) == torch.float64
    ]
    graph.retype([*graph.fx.find_nodes(op="get_attr"), *graph.calls()], torch.float64, torch.float32)
    for node in graph.fx.find_nodes(op="placeholder"):
        if getattr(fake_of(node), "dtype", None) == torch.float64:
            for user in [user for user in node.users if user is not output]:
                with graph.before(user):
                    user.replace_input_with(node, graph.cast(node, torch.float32))
    for node in fp64_outputs:
        with graph.before(output):
            output.replace_input_with(node, graph.cast(node, torch.float64))
