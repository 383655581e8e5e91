"""Finds what a user may take to be quantized or in the engine, and is not."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged, format_bytes
from trt_quant.compiler.export.lora import STACK_PREFIX
from trt_quant.detection import is_quantizer
from trt_quant.ir.dataflow import downstream_of
from trt_quant.ir.graph import clean_path
from trt_quant.ir.operators import operator_of
from trt_quant.report.layer import Omission
from trt_quant.report.report import Report
from trt_quant.signature.signature import user_inputs

# The smallest sizes worth reporting. An embedding is only gathered from, so it costs memory but no time.
_LARGE_WEIGHT, _LARGE_TABLE = 2**14, 2**20
_LARGE_SHARE = 0.05
_MULTIPLYING = re.compile(
    r"mm\b|mm_|matmul|linear\b|conv(?!ert)|attention|einsum|lstm|gru|rnn|higher_order|^cond|while"
)
_NAMES_IN_A_MESSAGE = 3
_WORDS = {
    "float_weight": "{share:.0%} of the engine's weights, by bytes, stay in float: {names}.",
    "unused_weights": "These inputs never reach {share:.0%} of the weights, so the engine lacks {names}.",
    "torch_multiply_adds": "PyTorch computes layers with {share:.0%} of the counted multiply-adds: {names}.",
}


class _Weight(NamedTuple):
    name: str
    tensor: Tensor
    node: fx.Node
    is_parameter: bool


def find_omissions(program: ExportedProgram, report: Report, remainder: torch.dtype | None) -> list[Omission]:
    """`remainder` is the type in which the engine holds FP32 weights, if it casts them."""
    stored: dict[Any, Any] = {**program.state_dict, **program.constants}
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    weights = [
        _Weight(clean_path(str(spec.target)), stored[spec.target], node, spec.kind == InputKind.PARAMETER)
        for node, spec in inputs
        if (spec.kind == InputKind.PARAMETER or str(spec.target).endswith(".payload"))
        and not re.search(rf"\blora_|{STACK_PREFIX}", str(spec.target))
    ]
    live = _behind(program.graph.output_node())
    varying = downstream_of(user_inputs(program))
    used = [weight for weight in weights if weight.node in live]
    converted = _converted_by_pt2e(program)
    unused = _unused_weights(weights, [*used, *(one for one in weights if one.name.startswith(converted))])
    return [*_float_weights(used, varying, report, remainder), *unused, *_in_pytorch(report)]


def warn_of(omissions: Sequence[Omission]) -> None:
    for kind, words in _WORDS.items():
        if own := [omission for omission in omissions if omission.kind == kind]:
            names = list(dict.fromkeys(omission.name or "(model)" for omission in own))
            share, listed = min(sum(one.share for one in own), 1), abridged(names, _NAMES_IN_A_MESSAGE)
            warn(f"{words.format(share=share, names=listed)} See 'Left out' in the report's details.")


def _float_weights(
    used: Sequence[_Weight], varying: set[fx.Node], report: Report, remainder: torch.dtype | None
) -> list[Omission]:
    if not report.sources:
        return []
    found = {}
    for name, tensor, node, is_parameter in used:
        is_table = all(operator_of(user) == "embedding" for user in node.users)
        is_large = tensor.dim() > 1 and tensor.numel() >= (_LARGE_TABLE if is_table else _LARGE_WEIGHT)
        if is_parameter and is_large and tensor.is_floating_point() and not _is_quantized(node, varying):
            dtype = remainder if remainder and tensor.dtype == torch.float32 else tensor.dtype
            size = tensor.numel() * dtype.itemsize
            detail = f"{format_bytes(size)} stay in {str(dtype).removeprefix('torch.')}"
            share = min(size / max(report.weight_bytes, 1), 1)
            found[tensor.data_ptr()] = Omission(name, "float_weight", share, detail)
    largest_first = sorted(found.values(), key=lambda omission: -omission.share)
    return largest_first if sum(omission.share for omission in largest_first) >= _LARGE_SHARE else []


def _converted_by_pt2e(program: ExportedProgram) -> tuple[str, ...]:
    """Return the prefixes of the weights' names in the graphs that ``convert_pt2e`` made.

    It deletes the unused weights, but keeps the float original beside each quantized one, which is a buffer.
    """
    buffers = program.graph_signature.inputs_to_buffers
    quantized = (
        clean_path(buffers[node.name])
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in buffers and node.meta["val"].itemsize == 1 and any(map(is_quantizer, node.users))
    )
    return tuple({name[: name.rfind(".") + 1] for name in quantized})


def _unused_weights(weights: Sequence[_Weight], used: Sequence[_Weight]) -> Iterator[Omission]:
    """Yield the outermost modules of which the engine has no weight."""
    addresses = {weight.tensor.data_ptr() for weight in used}
    in_use = {path for weight in used for path in _paths_to(weight.name)}
    unused: Counter[str] = Counter()
    for weight in weights:
        if weight.tensor.data_ptr() not in addresses:
            addresses.add(weight.tensor.data_ptr())
            unused[next((p for p in _paths_to(weight.name) if p not in in_use), weight.name)] += (
                weight.tensor.nbytes
            )
    total = sum({weight.tensor.data_ptr(): weight.tensor.nbytes for weight in weights}.values())
    if unused.total() >= max(_LARGE_WEIGHT, min(_LARGE_SHARE * total, 16 * _LARGE_TABLE)):
        for path, size in unused.most_common():
            yield Omission(
                path, "unused_weights", size / total, f"{format_bytes(size)} of weights are never used"
            )


def _in_pytorch(report: Report) -> Iterator[Omission]:
    total = sum(layer.multiply_adds for layer in report.layers) or 1
    layers = [layer for layer in report.layers if layer.mode == "torch"]
    for layer in layers:
        detail = f"PyTorch computes {layer.multiply_adds:,} multiply-adds"
        yield Omission(layer.name, "torch_multiply_adds", layer.multiply_adds / total, detail)
    counted = {layer.name for layer in layers}
    for name, operator in dict.fromkeys((fallback.name, fallback.operator) for fallback in report.fallbacks):
        if name not in counted and _MULTIPLYING.search(operator):
            yield Omission(
                name, "torch_multiply_adds", 0.0, f"PyTorch computes {operator}, whose work is not counted"
            )


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _behind(output: fx.Node) -> set[fx.Node]:
    """Return the nodes that the output depends on, or that a write in place may."""
    found = {output}
    for node in reversed(output.graph.nodes):
        if node in found or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            found.update(node.all_input_nodes)
    return found


def _is_quantized(weight: fx.Node, varying: set[fx.Node]) -> bool:
    """Whether the weight reaches a quantizer before it meets the inputs."""
    pending, seen = [weight], {weight}
    while pending:
        users = [user for user in pending.pop().users if user not in varying and user not in seen]
        if any(map(is_quantizer, users)):
            return True
        seen.update(users)
        pending += users
    return False
