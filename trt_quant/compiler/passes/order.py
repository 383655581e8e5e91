"""The passes, in order."""

from __future__ import annotations

from typing import Any

import torch

from trt_quant.common.quiet import warn
from trt_quant.compiler.export.exporting import Exported
from trt_quant.compiler.options import Options
from trt_quant.compiler.passes import targets, workarounds
from trt_quant.compiler.passes.autocast.casting import autocast, is_in_fp32
from trt_quant.compiler.passes.autocast.choosing import mark_exclusions
from trt_quant.compiler.passes.layers.activations import shape_microscaled_activations, sink_quantizers
from trt_quant.compiler.passes.layers.arranging import arrange_layers
from trt_quant.compiler.passes.layers.attention import group_broadcast_heads, share_cached_heads
from trt_quant.compiler.passes.layers.decoding import Decoding, keep_first_forms, leaves_layers_to_torch
from trt_quant.compiler.passes.layers.eager_attention import fuse_attention
from trt_quant.compiler.passes.layers.experts import stack_experts
from trt_quant.compiler.passes.layers.fp16_baseline import dequantize_all
from trt_quant.compiler.passes.layers.packing import pack_weights
from trt_quant.compiler.passes.normalizing import sizes, unsupported
from trt_quant.compiler.passes.normalizing.decomposing import decompose, decompose_unsupported, simplify
from trt_quant.compiler.passes.normalizing.devices import keep_host_calls_on_the_host
from trt_quant.compiler.passes.normalizing.importing import import_program
from trt_quant.compiler.passes.normalizing.pooling import rewrite_pooling
from trt_quant.compiler.passes.normalizing.probes import mark_probes
from trt_quant.compiler.passes.normalizing.shrinking import merge_reshapes, share_equal_calls
from trt_quant.compiler.passes.normalizing.smoothing import move_smoothing_scales
from trt_quant.compiler.passes.normalizing.unsupported import narrow_position_tables, split_complex
from trt_quant.compiler.passes.normalizing.views import absorb_transposes, gather_strided_views
from trt_quant.compiler.passes.runner import PassRunner
from trt_quant.compiler.passes.targets import settle_targets
from trt_quant.compiler.passes.workarounds import slice_along_heads, upcast_deconvolutions
from trt_quant.detection import SOURCES, is_quantizer, operator_name
from trt_quant.ir.check import Phase
from trt_quant.ir.folding import fold_constants
from trt_quant.ir.graph import Graph
from trt_quant.targets.quirks import Quirk
from trt_quant.targets.toolchain import Toolchain


def lower(
    exported: Exported, options: Options, *, tuned: bool = True, two_forms: bool = True
) -> tuple[Graph, Toolchain]:
    """Run the passes. Returns the graph, and the toolchain with the targets that have its formats.

    Without `tuned`, no layers are merged, and without `two_forms` each has one form. Those are to fall back
    on if the builder fails.
    """
    graph, run = _prepare(exported, options)
    if not two_forms:
        run(keep_first_forms)
    _fuse_attention(run, options, in_fp32=options.autocast is not None)
    if options.remainder_type:
        run(autocast, options.remainder_type)
    elif options.autocast and is_in_fp32(graph):
        warn(
            "a language model's decoding step keeps its own types, since its KV cache is an input. "
            f"Cast the model, with .to({options.autocast.dtype})."
        )
    toolchain = settle_targets(graph, options.toolchain, candidates=options.targets_are_candidates)
    merge = tuned and not leaves_layers_to_torch(options)
    if merge:
        # Layers that quantize one input alike then read the same node.
        run(share_equal_calls)
        run(sink_quantizers)
    decoding = Decoding.of(graph, exported, options, can_build=two_forms)
    run(
        arrange_layers,
        toolchain,
        exported.ranges,
        options.quantize_attention,
        merge,
        decoding,
        options.engine_limit,
    )
    _finish(run, toolchain)
    targets.check_linear_layers(graph, toolchain)
    return graph, toolchain


def lower_in_fp16(exported: Exported, options: Options, toolchain: Toolchain) -> Graph:
    """Run the passes with all quantization taken out, for the engine that the report compares with."""
    graph, run = _prepare(exported, options)
    run(dequantize_all)
    _fuse_attention(run, options, in_fp32=True)
    # An engine that keeps its FP32 inputs is compared with one that does too.
    run(autocast, torch.float16, options.remainder_type is not None)
    run(arrange_layers, toolchain, exported.ranges, False, True, Decoding.of(graph, exported, options))
    _finish(run, toolchain)
    return graph


def _prepare(exported: Exported, options: Options) -> tuple[Graph, PassRunner]:
    graph = import_program(exported.program)
    run = PassRunner(graph, options.dump_folder)
    # While the graph still has the calls that the user's model makes.
    run(mark_probes, is_quantizer)
    if options.autocast:
        run(mark_exclusions, options.autocast, exported.model)
    run.end(Phase.IMPORTED)

    normalize(run, options.upstream)
    run.end(Phase.NORMALIZED)

    run(pack_weights)
    run(stack_experts)
    run(share_cached_heads)
    run(fold_constants)
    run.end(Phase.PACKED)
    return graph, run


def _fuse_attention(run: PassRunner, options: Options, *, in_fp32: bool) -> None:
    if not (options.upstream.decompose_attention or leaves_layers_to_torch(options)):
        run(fuse_attention, options.upstream, in_fp32 or options.quantize_attention)


def _finish(run: PassRunner, toolchain: Toolchain) -> None:
    run(fold_constants)
    run.end(Phase.ARRANGED)

    quirks = toolchain.quirks
    if Quirk.BF16_DECONVOLUTION in quirks:
        run(upcast_deconvolutions)
    if Quirk.SINGLE_HEAD in quirks:
        run(workarounds.reshape_single_heads)
    if Quirk.SLICED_PROJECTION in quirks:
        run(slice_along_heads)
    run(shape_microscaled_activations, toolchain)
    normalize_sizes(run)
    # Tidy what the passes above added.
    run(simplify)
    run(fold_constants)
    run(merge_reshapes)
    if Quirk.JOINED_HEADS in quirks:
        run(workarounds.join_heads_without_the_batch)
    if Quirk.SEQUENCE_FIRST_HEADS in quirks:
        run(workarounds.transpose_heads_apart)
    if Quirk.QUANTIZED_ATTENTION_RESULT in quirks:
        run(workarounds.separate_fp8_quantizers)
    run(share_equal_calls)
    run.end(Phase.FINAL)


def normalize(run: PassRunner, settings: Any) -> None:
    """Lower the libraries' quantizers, and decompose and fold everything else."""
    # First, while the fake values still have the strides that the model sees.
    run(gather_strided_views)
    run(absorb_transposes)
    # Before decomposing, which then has less to do, and before the sources, which need their scales' values.
    run(fold_constants)
    run(move_smoothing_scales)
    run(lower_sources)
    run(split_complex)
    run(decompose, settings)
    run(fold_constants)
    run(narrow_position_tables)
    if settings.truncate_double:
        run(unsupported.truncate_double)
    run(rewrite_pooling)
    run(group_broadcast_heads)
    run(unsupported.remove_empty_tensors)
    # The limits of some operators ask whether an operand is constant.
    run(fold_constants)
    run(decompose_unsupported, settings)
    run(unsupported.remove_empty_tensors)
    run(fold_constants)
    run(keep_host_calls_on_the_host, settings)


def normalize_sizes(run: PassRunner) -> None:
    """Normalize the arithmetic on sizes. This runs after the layer passes, which add some too."""
    run(sizes.expand_sums)
    run(sizes.round_in_integers)


def lower_sources(graph: Graph) -> None:
    """Let each library that quantized the model turn its operators into ours."""
    called = {operator_name(node) for node in graph.calls()}
    for source in SOURCES:
        if any(map(source.owns_operator, called)):
            source.lower(graph)
