"""Collects the report from the lowered graph."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Sequence

from torch import Tensor, nn
from torch.export import ExportedProgram

from trt_quant.detection.source import Source
from trt_quant.errors import TrtQuantError, TrtQuantWarning
from trt_quant.exporting.borrowing import unwrap
from trt_quant.lowering.graph import Graph, clean_path, fake_of, module_path
from trt_quant.lowering.layers.operands import LAYER
from trt_quant.lowering.partition import Partition
from trt_quant.report import Fallback, Layer

_NAMES_IN_A_MESSAGE = 8


def collect_layers(graph: Graph, partition: Partition) -> list[Layer]:
    """Embeddings included."""
    return [
        dataclasses.replace(node.meta[LAYER], mode="torch", reason=partition.reasons[node])
        if node in partition.reasons
        else node.meta[LAYER]
        for node in graph.calls()
        if LAYER in node.meta
    ]


def collect_fallbacks(partition: Partition) -> list[Fallback]:
    return [
        Fallback(module_path(node), str(node.target), reason)
        for node, reason in sorted(partition.reasons.items())
        if node.target is not operator.getitem and not hasattr(fake_of(node), "node")
    ]


def weight_bytes(graph: Graph) -> int:
    tensors: dict[object, Tensor] = {(t.data_ptr(), t.nbytes): t for t in graph.constants.values()}
    return sum(tensor.nbytes for tensor in tensors.values())


def unused_quantizers(model: object, sources: Sequence[Source], program: ExportedProgram) -> list[str]:
    if not isinstance(model, nn.Module):
        return []
    model = unwrap(model)
    stacks = (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes)
    ran = {clean_path(path) for stack in stacks for path, _ in stack.values()}
    enabled = (clean_path(path) for source in sources for path in source.enabled_quantizers(model))
    return [path for path in enabled if path not in ran]


def check_modes(layers: Sequence[Layer], *, require_native: bool) -> None:
    """One warning for all emulated layers, or an error for those and for quantized ones left to PyTorch."""
    missed = [
        layer
        for layer in layers
        if layer.mode == "emulated"
        or (require_native and layer.mode == "torch" and not layer.has_float_weight)
    ]
    if not missed:
        return
    causes = []
    for reason in dict.fromkeys(layer.reason for layer in missed):
        names = [layer.name or "(model)" for layer in missed if layer.reason == reason]
        shown = names if require_native else names[:_NAMES_IN_A_MESSAGE]
        more = f" and {len(names) - len(shown)} more" if shown != names else ""
        causes.append(f"{', '.join(shown)}{more}: {reason}")
    count = f"{len(missed)} layer{'s' * (len(missed) > 1)}"
    if require_native:
        raise TrtQuantError(
            f"{count} can't be native. {'; '.join(causes)}",
            remedy="Change the recipe or the target, or leave require_native off to emulate them.",
        )
    warnings.warn(
        f"{count} emulated: the same numbers, but computed in float. {'; '.join(causes)}.",
        TrtQuantWarning,
        stacklevel=2,
    )
