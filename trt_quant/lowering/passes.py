"""The passes, in order."""

from __future__ import annotations

from typing import Any

from trt_quant.detection import SOURCES, is_quantizer, operator_name
from trt_quant.exporting.export import Exported
from trt_quant.lowering import cleanup
from trt_quant.lowering.checkpoints import mark_checkpoints
from trt_quant.lowering.decomposing import decompose, decompose_unsupported, simplify
from trt_quant.lowering.folding import absorb_transposes, fold_constants
from trt_quant.lowering.graph import Graph
from trt_quant.lowering.hardware import settle_targets
from trt_quant.lowering.importing import import_program
from trt_quant.lowering.layers import arrange_layers
from trt_quant.lowering.microscaling import shape_microscaled_activations
from trt_quant.lowering.pooling import rewrite_pooling
from trt_quant.lowering.projections import select_equal_parts
from trt_quant.lowering.shrinking import merge_reshapes, share_equal_calls
from trt_quant.lowering.weights import pack_weights
from trt_quant.targets import Toolchain


def lower(
    exported: Exported, toolchain: Toolchain, settings: Any, *, candidates: bool
) -> tuple[Graph, Toolchain]:
    graph = import_program(exported.program)
    # While the graph still has the calls that the user's model makes.
    mark_checkpoints(graph, is_quantizer)
    absorb_transposes(graph)
    # Before decomposing, which then has less to do, and before the sources, which need their scales' values.
    fold_constants(graph)
    operators = {operator_name(node) for node in graph.calls()}
    for source in SOURCES:
        if any(map(source.owns_operator, operators)):
            source.lower(graph)
    decompose(graph, settings)
    if settings.truncate_double:
        cleanup.truncate_double(graph)
    rewrite_pooling(graph)
    decompose_unsupported(graph, settings)
    cleanup.promote_integers(graph)
    cleanup.cast_before_reducing(graph)
    cleanup.squeeze_fixed_dimensions(graph)
    fold_constants(graph)
    pack_weights(graph)
    fold_constants(graph)
    toolchain = settle_targets(graph, toolchain, candidates=candidates)
    arrange_layers(graph, toolchain, exported.ranges)
    select_equal_parts(graph)
    shape_microscaled_activations(graph)
    cleanup.count_slices_from_the_start(graph)
    cleanup.spell_out_inferred_sizes(graph)
    # What the passes above added.
    simplify(graph)
    fold_constants(graph)
    merge_reshapes(graph)
    cleanup.join_heads_without_the_batch(graph)
    share_equal_calls(graph)
    return graph, toolchain
