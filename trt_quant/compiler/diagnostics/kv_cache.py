"""Warns if decoding copies the KV cache, as it does wherever attention is not one kernel."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from trt_quant.common.quiet import warn
from trt_quant.common.text import format_bytes
from trt_quant.compiler.diagnostics.context import DiagnosticContext
from trt_quant.ir.custom_ops import UPDATE_CACHE, takes_key_lengths
from trt_quant.ir.graph import fake_of
from trt_quant.runtime.memory import STATES
from trt_quant.targets.limits import OLDEST_WITH_GROUPED_HEADS, SINGLE_QUERY_SLOTS

# Fewer bytes take about as long as a few launches.
_FEWEST_BYTES, _SMALLEST_SHARE = 2**24, 0.1


def warn_of_copied_cache(
    context: DiagnosticContext, caches: Collection[str], step: Any, settings: Any
) -> None:
    """`caches` names the outputs that are updated in place, and `step` is the module that was exported."""
    kernels, cost = (launch.kernel for launch in context.launches.all), context.launches.cost
    copied = sum(
        kernel.bytes_moved
        for kernel in kernels
        if kernel.kind == "other" and any(one.name in caches for one in kernel.inputs)
    )
    if cost and copied >= max(_FEWEST_BYTES, _SMALLEST_SHARE * cost.bytes_moved):
        warn(
            f"For each token, attention copies its KV cache: {format_bytes(copied)} of the "
            f"{format_bytes(cost.bytes_moved)} that a step moves. {_remedy(context, step, settings)}"
        )


def _remedy(context: DiagnosticContext, step: Any, settings: Any) -> str:
    graph, toolchain = context.graph, context.toolchain
    caches = (node for node in graph.calls(UPDATE_CACHE) if not str(node.args[0]).startswith(STATES))
    largest = max(map(fake_of, caches), key=lambda fake: fake.shape[2])
    shorter = "give a smaller max_length."
    if settings.decompose_attention:
        return f"Leave decompose_attention off, or {shorter}"
    if getattr(step, "could_use_sdpa", False):
        return f"Load the model with attn_implementation='sdpa', or {shorter}"
    if not any(layer.kind == "attention" for layer in context.layers.values()):
        return f"TensorRT has no kernel for this model's attention, so {shorter}"
    if largest.dtype == torch.float32:
        return f"Use FP16 or BF16 (--dtype), or {shorter}"
    if toolchain.rtx and largest.shape[2] > SINGLE_QUERY_SLOTS:
        limit = f"give a max_length of at most {SINGLE_QUERY_SLOTS}."
        if toolchain.oldest < OLDEST_WITH_GROUPED_HEADS:
            return f"Give a target (--target) of sm{OLDEST_WITH_GROUPED_HEADS} or newer, or {limit}"
        if any(map(takes_key_lengths, graph.calls())):
            return f"Leave key_lengths off, or {limit}"
    return shorter.capitalize()
