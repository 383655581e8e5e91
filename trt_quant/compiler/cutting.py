"""Cuts a stage whose weights are too large to build at once into consecutive engines.

A cut comes right after a matmul or a convolution, whose result the builder writes to memory anyway. Every
other call goes with the first layer that needs it, so a residual add stays in one kernel with the next norm.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence

from torch import fx

from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged, format_bytes
from trt_quant.compiler.engine_size import EngineLimit
from trt_quant.compiler.partition import Partition, Stage, connect, gather_stage
from trt_quant.compiler.passes.layers.decoding import joins_a_recurrence, second_forms
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.custom_ops import CAUSAL_WITHIN, JOIN_FORMS, WHILE_DECODING
from trt_quant.ir.graph import Graph, block_path, fake_of, is_foldable, module_name, module_path
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import SPLITS, aten, is_view, kind_of, operator_of
from trt_quant.ir.sizes import Constants, builder_memory, constant_bytes, constants_of
from trt_quant.report.memory import Cut

_NAMES_SHOWN = 4


def cut_to_size(graph: Graph, partition: Partition, limit: EngineLimit) -> Partition:
    """Return the partition with each engine that is above the limit as several."""
    too_large = [stage.in_engine and limit.cuts(graph, stage.nodes) for stage in partition.stages]
    if not any(too_large):
        return partition
    for stage in itertools.compress(partition.stages, too_large):
        _ask_inputs_for_sizes(stage)
    stages: list[Stage] = []
    for stage, is_cut in zip(partition.stages, too_large, strict=True):
        # Any stage may have one of the sizes, and so another input.
        whole = gather_stage(stage.in_engine, stage.nodes, stage.repeated)
        stages += _cut(graph, stage, limit.piece) if is_cut else [whole]
    return Partition(connect(graph, stages), partition.reasons)


def describe_cuts(graph: Graph, partition: Partition) -> list[Cut]:
    cuts, earlier = list[Cut](), Constants()
    for first, second in itertools.pairwise(partition.stages):
        if not (first.in_engine and second.in_engine):
            earlier = {}
            continue
        earlier |= constants_of(graph, first.nodes)
        again = sum(size for key, size in constants_of(graph, second.nodes).items() if key in earlier)
        last, following = _layers(first)[-1], _layers(second)[0]
        is_inside = block_path(last) == block_path(following)
        cuts.append(Cut(module_path(last) if is_inside else block_path(last), again))
    return cuts


def warn_of_cuts(graph: Graph, partition: Partition, cuts: Sequence[Cut], limit: EngineLimit) -> None:
    """Warn of cuts that the user did not ask for, or of an engine above the limit that they gave."""
    engines = [stage for stage in partition.stages if stage.in_engine]
    if limit.memory is not None and cuts:
        needed = builder_memory(graph, {node for stage in engines for node in stage.nodes})
        warn(
            f"the model is cut into several engines, since building one would take up to "
            f"{format_bytes(needed)} of memory. max_engine_size (--max-engine-size) sets your own limit."
        )
    elif limit.memory is None and engines:
        largest = max(engines, key=lambda stage: constant_bytes(graph, stage.nodes))
        if (size := constant_bytes(graph, largest.nodes)) > limit.piece:
            layers = dict.fromkeys(module_name(node) for node in largest.nodes if marks(node).decision)
            warn(
                f"an engine has {format_bytes(size)} of weights, though max_engine_size is "
                f"{format_bytes(limit.piece)}, since it can't be cut further: "
                f"{abridged([*layers], _NAMES_SHOWN)}."
            )


def _layers(stage: Stage) -> list[fx.Node]:
    return [node for node in stage.nodes if _is_layer(node)] or stage.nodes


def _cut(graph: Graph, stage: Stage, most: int) -> list[Stage]:
    ends, repeated = _ends(graph, stage) or stage.nodes[-1:], _repeated(stage)
    parts = _parts(stage, ends, repeated)
    weights = [constants_of(graph, _behind(part, repeated)) for part in parts]
    starts = _choose_starts(weights, [*itertools.starmap(_drawback, itertools.pairwise(ends))], most)
    pieces = (itertools.chain(*parts[a:b]) for a, b in itertools.pairwise([*starts, len(parts)]))
    return [gather_stage(True, piece, repeated) for piece in pieces]


def _ask_inputs_for_sizes(stage: Stage) -> None:
    """Take each size from the first input that has it, so that no value crosses a cut only for its shape."""
    sources = {
        str(size): (node, axis)
        for node in reversed(stage.inputs)
        for axis, size in enumerate(fake_of(node).shape)
    }
    own = set(stage.nodes) - stage.repeated
    for node in stage.nodes:
        found = sources.get(str(fake_of(node))) if node.target is aten.sym_size.int else None
        # An earlier stage may have this call too, unless it is about a result of this one.
        if found and (found[0].op == "placeholder" or (node.args[0] in own and found[0] < node)):
            node.args = found


def _ends(graph: Graph, stage: Stage) -> list[fx.Node]:
    """Return the results that an engine may end with, in order."""
    second, ends = second_forms(graph), list[fx.Node]()
    for node in stage.nodes:
        if node.target is JOIN_FORMS and not joins_a_recurrence(node):
            # The builder drops the unused form only if it sees the join.
            forked = min(one.args[0] for one in _behind([node], second) if one.target is WHILE_DECODING)
            ends = [*(end for end in ends if end <= forked or end.target is JOIN_FORMS), node]
        elif node not in second and _is_layer(node):
            ends.append(node)
    return ends


def _is_layer(node: fx.Node) -> bool:
    decision = marks(node).decision
    return decision is not None and decision.kind != "embedding" and decision.weight_bytes > 0


def _repeated(stage: Stage) -> set[fx.Node]:
    """Return the calls that each engine makes for itself: views, those on weights, and what can't cross."""
    found = set(stage.repeated)
    fixed = {node for node in found if node.op == "get_attr"}
    for node in stage.nodes:
        if fixed.issuperset(node.all_input_nodes) and (node.target is DEQUANTIZE or is_foldable(node.target)):
            fixed.add(node)
        is_item = node.target is operator.getitem and node.args[0] in found
        is_free = is_view(node) or operator_of(node) in SPLITS or node.target is CAUSAL_WITHIN
        if (is_item or is_free or node in fixed) and node not in stage.outputs:
            found.add(node)
    return found


def _parts(stage: Stage, ends: Sequence[fx.Node], repeated: set[fx.Node]) -> list[list[fx.Node]]:
    """Return the calls that go with each end: those that it is the first to need."""
    place = {end: index for index, end in enumerate(ends)} | _block_tails(stage, ends, repeated)
    for node in reversed(stage.nodes):
        if needed := [place[user] for user in node.users if user in place]:
            place[node] = min(place.get(node, len(ends)), *needed)
    parts: list[list[fx.Node]] = [[] for _ in ends]
    for node in stage.nodes:
        if node not in place or (node.target is operator.getitem and node not in repeated):
            # Only a result needs it, or it is part of a tuple, which can't cross.
            place[node] = max((place.get(one, 0) for one in node.all_input_nodes), default=0)
        if node not in repeated:
            parts[place[node]].append(node)
    return parts


def _block_tails(stage: Stage, ends: Sequence[fx.Node], repeated: set[fx.Node]) -> dict[fx.Node, int]:
    """Return the calls that follow the last layer of a block, if the builder would fuse them into it.

    It does so for convolutions and float layers. A second form's result needs a cast in any case.
    """
    tails: dict[fx.Node, int] = {}
    order = {node: index for index, node in enumerate(stage.nodes)}
    for index, (end, following) in enumerate(itertools.pairwise(ends)):
        is_packed_matmul = marks(end).direct and kind_of(end.target) == "matmul"
        if not is_packed_matmul and (block := block_path(end)) != block_path(following):
            after = stage.nodes[order[end] + 1 : order[following]]
            tails |= {node: index for node in after if node not in repeated and block_path(node) == block}
    return tails


def _drawback(end: fx.Node, following: fx.Node) -> int:
    """Rank a cut: between blocks, inside one, or between layers of one input, which the builder may merge."""
    return (block_path(end) == block_path(following)) + (end.args[0] is following.args[0])


def _choose_starts(weights: Sequence[Constants], drawbacks: Sequence[int], most: int) -> list[int]:
    """Return the first part of each engine. `drawbacks` are those of a cut after each part.

    It minimizes, in this order: the excess over the limit, the drawbacks, the number of engines, and their
    sizes. Squares favour equal engines, and let a cut be worth a second copy of a tied weight.
    """
    best: list[tuple[tuple[int, ...], list[int]]] = [((0, 0, 0, 0), [])]
    for stop in range(1, len(weights) + 1):
        held: Constants = {}
        size, choices = 0, []
        for start in reversed(range(stop)):
            size += sum(count for key, count in weights[start].items() if key not in held)
            held |= weights[start]
            cost = max(size - most, 0) ** 2, drawbacks[start - 1] if start else 0, 1, size**2
            choices.append((tuple(map(operator.add, best[start][0], cost)), start))
        total, start = min(choices)
        best.append((total, [*best[start][1], start]))
    return best[-1][1]


def _behind(calls: Iterable[fx.Node], among: set[fx.Node]) -> set[fx.Node]:
    """Return the calls, and the nodes of `among` that they read, directly or through such nodes."""
    return set(gather_stage(True, calls, among).nodes)
