"""Converts between experts that a checkpoint quantizes one by one, and the stacks of transformers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from trt_quant.checkpoints.methods import Method
from trt_quant.checkpoints.methods.base import QuantizedLayer
from trt_quant.checkpoints.names import Names
from trt_quant.checkpoints.shards import Shards
from trt_quant.detection.experts.packed import ExpertInputs, ExpertWeights, as_expert_weights, round_alike
from trt_quant.detection.experts.routed import is_experts, projections_of
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.formats import PackedWeight
from trt_quant.ir.stacking import stack_rows

_KEY = re.compile(r"(?P<experts>.+)\.(?P<number>\d+)\.(?P<matrix>w[123]|(gate|up|down)_proj)\.(?P<part>\w+)")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_ALIKE = "Quantize all experts of a layer alike."


class Stack(NamedTuple):
    """One projection of all experts. `layer` stands for the module that holds them."""

    layer: QuantizedLayer
    parameter: str
    weights: ExpertWeights
    inputs: ExpertInputs | None


def read_experts(model: nn.Module, shards: Shards, names: Names, method: Method) -> Iterator[Stack]:
    """Yield each quantized stack. One in float is left for the loader of plain tensors."""
    found: dict[str, dict[tuple[int, str], dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in shards.entries:
        if match := _KEY.fullmatch(key):
            matrix = _MIXTRAL_NAMES.get(match["matrix"], match["matrix"])
            found[match["experts"]][int(match["number"]), matrix][match["part"]] = key
    for stored_name, matrices in found.items():
        path = names.module(f"{stored_name}.down_proj")
        experts: Any = None if path is None else model.get_submodule(path)
        if path is None or not is_experts(experts) or experts.is_transposed or experts.has_bias:
            continue
        layer = QuantizedLayer(path, stored_name, experts, shards)
        for parameter, parts in _parts_of(experts).items():
            members = _members(layer, parameter, parts, matrices)
            quantizations = [method.read(member).get("weight") for member in members]
            if any(quantizations):
                yield _stacked(layer, parameter, members, quantizations, len(parts))


def split_experts(model: nn.Module, names: Names, name: str, stack: PackedWeight) -> dict[str, PackedWeight]:
    """Undo the stacking: return each expert's matrices, by their modules' paths in a checkpoint.

    The result is empty unless transformers joins those matrices to this very stack.
    """
    path, _, parameter = name.rpartition(".")
    experts: Any = model.get_submodule(path)
    if not is_experts(experts) or experts.is_transposed or experts.has_bias or stack.offset is not None:
        return {}
    usual = _parts_of(experts)[parameter]
    mixtrals = [next(old for old, new in _MIXTRAL_NAMES.items() if new == part) for part in usual]
    for parts in (usual, mixtrals):
        paths = [f"{path}.{number}.{part}" for number in range(stack.shape[0]) for part in parts]
        if _are_stacked_as(name, [f"{one}.weight" for one in paths], stack.shape[0], names):
            shape = stack.shape[1] // len(parts), stack.shape[2]
            pieces = zip(
                paths, stack.payload.chunk(len(paths)), stack.scale.flatten().chunk(len(paths)), strict=True
            )
            return {
                one: PackedWeight(payload, scale, None, None, shape, stack.format, stack.dtype)
                for one, payload, scale in pieces
            }
    return {}


def _are_stacked_as(name: str, keys: list[str], count: int, names: Names) -> bool:
    """Let transformers join small matrices under these keys, and see where their values land."""
    if not all(names.tensor(key) == name and names.is_converted(key) for key in keys):
        return False
    marks = torch.arange(len(keys) * 6.0).reshape(-1, 2, 3)
    try:
        joined = dict(names.converted(dict(zip(keys, marks, strict=True))))
    except (RuntimeError, ValueError, LookupError):
        return False
    return joined.keys() == {name} and torch.equal(joined[name], marks.reshape(count, -1, 3))


def _parts_of(experts: Any) -> dict[str, tuple[str, ...]]:
    """Return, for each stack, the matrices that an expert has in it."""
    first = ("gate_proj", "up_proj") if experts.has_gate else ("up_proj",)
    return dict(zip(projections_of(experts), (first, ("down_proj",)), strict=True))


def _members(
    layer: QuantizedLayer,
    parameter: str,
    parts: tuple[str, ...],
    matrices: dict[tuple[int, str], dict[str, str]],
) -> list[QuantizedLayer]:
    """Present each stored matrix as the linear layer that it was, in the order of the stack's rows."""
    stack = layer.module.get_parameter(parameter)
    count, rows, columns = stack.shape
    linear = nn.Linear(columns, rows // len(parts), bias=False, device="meta", dtype=stack.dtype)
    members = []
    for number in range(count):
        for part in parts:
            keys = matrices.get((number, part), {})
            stored_name = next(iter(keys.values()), f"{layer.stored_name}.{number}.{part}.").rpartition(".")[
                0
            ]
            members.append(
                QuantizedLayer(f"{layer.name}.{number}.{part}", stored_name, linear, layer.shards, keys)
            )
    return members


def _stacked(
    layer: QuantizedLayer, parameter: str, members: list[QuantizedLayer], quantizations: list[Any], parts: int
) -> Stack:
    for index, (member, quantization) in enumerate(zip(members, quantizations, strict=True)):
        _check_member(member, quantization, quantizations[index - index % parts])
    stacked = stack_rows(
        [quantization.weight for quantization in quantizations], layer.module.get_parameter(parameter).shape
    )
    quantizers = [quantization.input for quantization in quantizations[::parts]]
    has_inputs = any(quantizers)
    if stacked is None or (has_inputs and not (all(quantizers) and ExpertInputs.can_join(quantizers))):
        raise layer.error(parameter, "is made of experts whose formats differ", _ALIKE)
    if (block := quantizations[0].weight.format.block) == (1, stacked[0].shape[-1]):
        # Stacking calls one group a whole row, which compressed-tensors could not store again for INT4.
        stacked[0].format = stacked[0].format.replace(block=block)
    weights = as_expert_weights(stacked[0], len(quantizers), stacked[1])
    return Stack(layer, parameter, weights, ExpertInputs(quantizers) if has_inputs else None)


def _check_member(
    member: QuantizedLayer, quantization: LayerQuantization | None, gate: LayerQuantization
) -> None:
    if quantization is None:
        raise member.error("weight", "is in float or missing, but other experts are quantized", _ALIKE)
    if quantization.output is not None:
        raise member.error(
            "weight", "has a quantized result", "Quantize only the experts' weights and inputs."
        )
    if not round_alike(quantization.input, gate.input):
        cause = "quantizes its input otherwise than the expert's gate, though one matmul computes both"
        raise member.error("weight", cause, "Calibrate the two together, or quantize only their weights.")
    # GPTQ tools save a bias of zeros for layers that have none.
    if "bias" in member and member.take("bias").any():
        raise member.error("bias", "is stored, but these experts have no bias")
