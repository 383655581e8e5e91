"""The rounding of earlier releases, which their files need in order to verify."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trt_quant.common.context import isolated
from trt_quant.detection.torchao.tensors import read_tensor
from trt_quant.errors import TrtQuantError
from trt_quant.formats import PackedWeight
from trt_quant.formats.activation import InputQuantizer, RuntimeScale
from trt_quant.formats.attach import attach_input_quantizer
from trt_quant.quantization import rtn
from trt_quant.quantization.choice_file import as_choice
from trt_quant.quantization.recipe import AUTO, WEIGHTS_ONLY
from trt_quant.quantization.weights import Weight, find_weights, with_packed_weights


def quantize_uniformly(
    model: nn.Module, family: str, pack: Callable[[Weight, str], PackedWeight] = rtn.pack
) -> nn.Module:
    """Return a copy with every weight in the family. For a 4-bit one, convolutions get INT8."""
    with isolated():
        return with_packed_weights(
            model, {weight: pack(weight, _entry(weight, family)) for weight in find_weights(model)}
        )


def _entry(weight: Weight, family: str) -> str:
    if not rtn.suits(weight, family):
        return "int8"
    return rtn.int4_that_divides(weight) if family == "int4" else family


def quantize_linear_layers(model: nn.Module, name: str, *, per_token_inputs: bool = False) -> nn.Module:
    """Return a copy with each ``nn.Linear`` whose rows are whole blocks in the menu's format `name`.

    A table that is tied to such a layer stays in float. `per_token_inputs` also rounds the layers' inputs to
    that type, with a scale for each token.
    """
    format = rtn.FORMATS[name]
    with isolated():
        packed = {}
        for weight in find_weights(model):
            holders = tuple(
                held for held in weight.holders if isinstance(model.get_submodule(held[0]), nn.Linear)
            )
            if holders and weight.parameter.shape[1] % max(format.block[-1], 1) == 0:
                packed[dataclasses.replace(weight, holders=holders)] = rtn.pack_like_torchao(weight, name)
        if not packed:
            raise TrtQuantError(
                f"{name} fits none of its nn.Linear layers",
                where=type(model).__name__,
                remedy="Quantize and compile the model beforehand, and package the saved engine.",
            )
        quantized = with_packed_weights(model, packed)
        for path in (path for weight in packed for path, _ in weight.holders if per_token_inputs):
            rule = RuntimeScale(divisor=(format.high - format.low) / 2)
            attach_input_quantizer(
                quantized.get_submodule(path), InputQuantizer(format.replace(runtime=True), rule=rule)
            )
    return quantized


def quantize_again(record: dict[str, Any], model: nn.Module, file: str | None) -> nn.Module:
    """Apply such a record. One that is malformed raises `LookupError`, `TypeError` or `ValueError`."""
    if record["format"] != AUTO:
        family = WEIGHTS_ONLY[WEIGHTS_ONLY.index(record["format"])]
        if record["torchao"] and importlib.util.find_spec("torchao") is None:
            raise TrtQuantError(
                "torchao quantized it, and must do so again for a comparison",
                where=file,
                remedy="Run: pip install 'trt-quant[torchao]'",
            )
        return quantize_uniformly(model, family, pack_as_torchao_did if record["torchao"] else rtn.pack)
    with isolated():
        try:
            choice = as_choice(dict(record["choice"]["formats"]), find_weights(model), None)
        except TrtQuantError as error:
            raise TrtQuantError(
                error.cause, where=file, remedy="Pass the model that was compiled."
            ) from error
        return with_packed_weights(
            model, {weight: rtn.pack(weight, name) for weight, name in choice.items() if name != rtn.FLOAT}
        )


def pack_as_torchao_did(weight: Weight, name: str) -> PackedWeight:
    """Like `menu.pack`, with torchao's codes wherever torchao has some."""
    return _by_torchao(weight, name) or rtn.pack(weight, name)


def _by_torchao(weight: Weight, entry: str) -> PackedWeight | None:
    """Round with torchao. Return None for a convolution, a short last block or a row of zeros."""
    from torchao import quantization as ao

    inputs = weight.parameter.shape[0 if weight.transposed else 1]
    if weight.kind != "matrix" or inputs % max(rtn.FORMATS[entry].block[-1], 1):
        return None
    if entry == "int8":
        config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    elif entry == "fp8":
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    elif entry == "nvfp4":
        from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

        config = NVFP4WeightOnlyConfig()
    else:
        config = ao.IntxWeightOnlyConfig(vars(torch)["int4"], ao.PerGroup(rtn.FORMATS[entry].block[-1]))
    values = weight.parameter.detach()
    rows = (values.t() if weight.transposed else values).contiguous()
    layer = nn.Linear(rows.shape[1], rows.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(rows, requires_grad=False)
    ao.quantize_(layer, config)
    packed = read_tensor(layer.weight, weight.name).weight
    # It divides by a scale of zero, as for a padding token's embedding, and stores NaN.
    if not (packed.scale.float().abs() > 0).all():
        return None
    return rtn.for_module(weight, packed)
