"""Readers and rounders that only earlier releases' files need. New code uses `rtn` and `state`.

TorchServe archives that quantize at start-up also round here, so that their weights stay what they were.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.common.context import isolated
from trt_quant.detection.torchao.tensors import read_tensor
from trt_quant.errors import TrtQuantError
from trt_quant.formats import FP8, InputQuantizer, PackedWeight, RuntimeScale, attach_input_quantizer
from trt_quant.formats.state import QuantizationState, read_quantizer, read_weight
from trt_quant.ir.graph import clean_path
from trt_quant.quantization import rtn
from trt_quant.quantization.choice_file import as_choice
from trt_quant.quantization.recipe import AUTO, WEIGHTS_ONLY
from trt_quant.quantization.weights import Weight, find_weights, with_packed_weights

RECORD_VERSION, RECORD_TENSORS = 2, "simulator/quantization.bin"

_PICKLED_RECORD = "_trt_quant_record"
_STORED_TYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "uint8", "int64", "float8_e4m3fn")
}


def read_record(record: dict[str, Any], content: bytes) -> QuantizationState:
    """Read version 2 of ``quantization.json``, whose tensors follow one another in `content`."""
    tensors, start = {}, 0
    for name, (type_name, shape) in record["tensors"].items():
        dtype = _STORED_TYPES[type_name]
        end = start + math.prod(shape) * dtype.itemsize
        if not start < end <= len(content):
            raise ValueError(f"{name} is cut short")
        tensors[name] = torch.frombuffer(bytearray(content[start:end]), dtype=dtype).reshape(shape)
        start = end

    def reader(prefix: str) -> Callable[[str], Tensor]:
        return lambda part: tensors[f"{prefix}/{part}"]

    weights, inputs = record["weights"].items(), record["inputs"].items()
    return QuantizationState(
        weights={name: read_weight(entry, reader(f"weights/{name}")) for name, entry in weights},
        inputs={path: read_quantizer(entry, reader(f"inputs/{path}")) for path, entry in inputs},
        input_scales=_by_module(tensors, "columns/"),
        output_scales=_by_module(tensors, "rows/"),
        dtype=record["narrowed"] and _STORED_TYPES[record["narrowed"]],
        checksums={name: entry["checksums"] for name, entry in weights},
    )


def with_pickled_record(state: QuantizationState, model: nn.Module) -> QuantizationState:
    """Complete the state of a model that an earlier release pickled, from the record on its root."""
    if (record := vars(model).get(_PICKLED_RECORD)) is None:
        return state
    known = record["checksums"]
    return state.replace(
        output_scales=_by_module(record["factors"], "rows/"),
        checksums={name: known[clean_path(name)] for name in state.weights if clean_path(name) in known},
    )


def _by_module(by_parameter: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix).rpartition(".")[0]: torch.as_tensor(scales)
        for name, scales in by_parameter.items()
        if name.startswith(prefix)
    }


def pack_absmax(weight: Weight, name: str) -> PackedWeight:
    """Round to nearest with absmax scales, as version 1 of a choice file implies."""
    values, format = weight.parameter.detach(), rtn.FORMATS[name]
    if weight.kind == "convolution" or format.element.bits == 8:
        return rtn.pack(weight, name)
    rows = (values.mT.contiguous() if weight.transposed else values).flatten(0, -2)
    if format.is_microscaled:
        global_scale = rows.abs().max().float() / (format.high * FP8.high)
        return rtn.for_module(weight, PackedWeight.quantize(rows, format, global_scale))
    scales = rtn.WeightScales(format, rtn.absmax_scale(rows, format, rows.dtype))
    return rtn.for_module(weight, scales.pack(scales.nearest(rows), rows.dtype))


def _pack_like_torchao(weight: Weight, name: str) -> PackedWeight:
    """Like `pack_absmax`, but multiply by the scale's reciprocal as torchao does.

    A block's largest value lies halfway between two integer codes, so that last bit decides which it gets.
    """
    values, format = weight.parameter.detach(), rtn.FORMATS[name]
    if format.family not in ("int8", "int4") or weight.transposed:
        return pack_absmax(weight, name)
    scales = rtn.WeightScales(format, rtn.absmax_scale(values, format, values.dtype))
    # The reciprocal of a scale of zero is infinite.
    quotients = (values.float() * scales.steps(values.shape).reciprocal()).nan_to_num(0)
    return rtn.for_module(weight, scales.pack(quotients.round().clamp(format.low, format.high), values.dtype))


def quantize_uniformly(
    model: nn.Module, family: str, pack: Callable[[Weight, str], PackedWeight] = pack_absmax
) -> nn.Module:
    """Return a copy with every weight in the family. For a 4-bit one, convolutions get INT8."""
    with isolated():
        return with_packed_weights(
            model, {weight: pack(weight, _format_name(weight, family)) for weight in find_weights(model)}
        )


def _format_name(weight: Weight, family: str) -> str:
    if not rtn.suits(weight, family):
        return "int8"
    if family == "int4":
        return f"int4/{next((block for block in (128, 64) if weight.inputs % block == 0), 32)}"
    return family


def quantize_linear_layers(model: nn.Module, name: str, *, per_token_inputs: bool = False) -> nn.Module:
    """Return a copy with each ``nn.Linear`` whose rows are whole blocks in the format `name`.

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
                packed[dataclasses.replace(weight, holders=holders)] = _pack_like_torchao(weight, name)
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
    """Apply a ``quantization.json`` with no version, which names a rounding and holds no codes."""
    if record["format"] != AUTO:
        family = WEIGHTS_ONLY[WEIGHTS_ONLY.index(record["format"])]
        if record["torchao"] and importlib.util.find_spec("torchao") is None:
            raise TrtQuantError(
                "torchao quantized it, and must do so again for a comparison",
                where=file,
                remedy="Run: pip install 'trt-quant[torchao]'",
            )
        return quantize_uniformly(model, family, _pack_by_torchao if record["torchao"] else pack_absmax)
    with isolated():
        try:
            choice = as_choice(dict(record["choice"]["formats"]), find_weights(model), None)
        except TrtQuantError as error:
            raise TrtQuantError(
                error.cause, where=file, remedy="Pass the model that was compiled."
            ) from error
        return with_packed_weights(
            model, {weight: pack_absmax(weight, name) for weight, name in choice.items() if name != rtn.FLOAT}
        )


def _pack_by_torchao(weight: Weight, name: str) -> PackedWeight:
    """Like `pack_absmax`, with torchao's codes wherever torchao has some."""
    return _by_torchao(weight, name) or pack_absmax(weight, name)


def _by_torchao(weight: Weight, name: str) -> PackedWeight | None:
    """Round with torchao. Return None for a convolution, a short last block or a row of zeros."""
    from torchao import quantization as ao

    inputs = weight.parameter.shape[0 if weight.transposed else 1]
    if weight.kind != "matrix" or inputs % max(rtn.FORMATS[name].block[-1], 1):
        return None
    if name == "int8":
        config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    elif name == "fp8":
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    elif name == "nvfp4":
        from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

        config = NVFP4WeightOnlyConfig()
    else:
        config = ao.IntxWeightOnlyConfig(vars(torch)["int4"], ao.PerGroup(rtn.FORMATS[name].block[-1]))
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
