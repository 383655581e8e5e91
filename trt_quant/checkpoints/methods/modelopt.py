"""Reads the checkpoints that ModelOpt's `export_hf_checkpoint` writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.checkpoints.skeleton import as_linear
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.formats import (
    FP4,
    FP8,
    INT4,
    INT8,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_ROW,
    WHOLE,
    Format,
    InputQuantizer,
    PackedWeight,
)

_MIXED = "MIXED_PRECISION"
_PER_CHANNEL = (1, WHOLE)
_INT4_GROUPS = Format(INT4, (1, 128))


@dataclass(frozen=True)
class _Algorithm:
    """The formats of one ``quant_algo``, with the default group size.

    Static and NVFP4 inputs come with a stored ``input_scale``.
    """

    weight: Format
    input: Format | None = None


_ALGORITHMS = {
    "W8A16": _Algorithm(Format(INT8, _PER_CHANNEL)),
    "W8A8_SQ_PER_CHANNEL": _Algorithm(Format(INT8, _PER_CHANNEL), Format(INT8)),
    "FP8": _Algorithm(Format(FP8), Format(FP8)),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(Format(FP8, _PER_CHANNEL), Format(FP8, PER_ROW, runtime=True)),
    "FP8_PB_WO": _Algorithm(Format(FP8, (128, 128))),
    "W4A16_AWQ": _Algorithm(_INT4_GROUPS),
    "W4A8_AWQ": _Algorithm(_INT4_GROUPS, Format(FP8)),
    "NVFP4": _Algorithm(NVFP4, NVFP4),
    "NVFP4_AWQ": _Algorithm(NVFP4, NVFP4),
    "W4A16_NVFP4": _Algorithm(NVFP4),
    "W4A8_NVFP4_FP8": _Algorithm(NVFP4, Format(FP8)),
    "MXFP8": _Algorithm(MXFP8, MXFP8),
    "MXFP4": _Algorithm(MXFP4, MXFP4),
    "W4A16_MXFP4": _Algorithm(MXFP4),
    "W4A8_MXFP4_FP8": _Algorithm(MXFP4, Format(FP8, runtime=True)),
}


class ModelOptLayout(Method):
    def __init__(self, sources: Sequence[Settings], config: Settings) -> None:
        """`sources` are the settings in hf_quant_config.json, in config.json, or both."""
        super().__init__()
        if not sources:
            raise Settings(config.file.with_name("hf_quant_config.json"), {}).error(
                "quantization", "is missing"
            )
        first, *others = (source.child("quantization") or source for source in sources)
        merged = dict(first.values)
        for other in others:
            for key, value in other.values.items():
                if merged.get(key) is None:
                    merged[key] = value
                elif key in ("quant_algo", "group_size") and value not in (None, merged[key]):
                    cause = f"is {merged[key]!r}, but {value!r} in {other.file.name}"
                    raise first.error(key, cause, "Keep the file that was exported with these weights.")
        self._settings = settings = Settings(first.file, merged, first.prefix)
        self.quantizes_kv_cache = bool(merged.get("kv_cache_quant_algo") or merged.get("kv_cache_scheme"))
        if settings.get("quant_algo", str, _MIXED) != _MIXED:
            _algorithm(settings)

    def prepare(self, model: nn.Module) -> None:
        # ModelOpt transposes every Conv1D, even those that it then leaves in float.
        for module in model.modules():
            as_linear(module)

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        lost_its_weight = "weight_scale" in layer and "weight" not in layer
        if not (layer.has_codes() or lost_its_weight):
            return {}
        settings = self._settings
        if settings.get("quant_algo", str) == _MIXED:
            layers = settings.child("quantized_layers")
            settings = layers.child(layer.name if layer.name in layers.values else layer.stored_name)
        algorithm = _algorithm(settings)
        weight = _weight(layer, _with_group_size(algorithm.weight, settings, layer))
        if algorithm.weight.element == INT4 and algorithm.input is not None:
            # The scale with which W4A8 kernels carry the dequantized weight in FP8. It cancels out.
            layer.positive_scalar("weight_scale_2")
        return {"weight": LayerQuantization(weight, self._input(layer, algorithm.input))}

    def _input(self, layer: QuantizedLayer, format: Format | None) -> InputQuantizer | None:
        pre_scale = layer.scale("pre_quant_scale", layer.shape[1:2]) if "pre_quant_scale" in layer else None
        if format is not None and format.runtime and "input_scale" in layer:
            format = Format(format.element)
        scale = None
        if format is not None and not format.runtime and format.scale_type != "e8m0":
            scale = None if isinstance(layer.module, nn.Embedding) else self.input_scale(layer, "input_scale")
            format = None if scale is None else format
        if format is None and pre_scale is None:
            return None
        return InputQuantizer(format, scale=scale, pre_scale=pre_scale)


def _algorithm(settings: Settings) -> _Algorithm:
    name = settings.get("quant_algo", str)
    if name.upper() not in _ALGORITHMS:
        remedy = f"Export with one of: {', '.join(_ALGORITHMS)}."
        raise settings.error("quant_algo", f"is {name!r}, which can't be read", remedy)
    if settings.get("has_zero_point", bool, False):
        raise settings.error("has_zero_point", "is true, which can't be read", "Export symmetric weights.")
    return _ALGORITHMS[name.upper()]


def _with_group_size(format: Format, settings: Settings, layer: QuantizedLayer) -> Format:
    if not format.is_blocked:
        return format
    size = settings.size("group_size", None)
    if size is None:
        # Not every version repeats the size in config.json.
        columns, groups = layer.matrix_shape[1], (layer.stored_shape("weight_scale") or (0,))[-1]
        is_evident = format.block[0] == 1 and groups and columns % groups == 0
        size = columns // groups if is_evident else format.block[-1]
    return format.replace(block=tuple(extent if extent == 1 else size for extent in format.block))


def _weight(layer: QuantizedLayer, format: Format) -> PackedWeight:
    shape, dtype = layer.shape, layer.weight.dtype
    if format.element == INT4:
        rows, columns = layer.matrix_shape
        # A byte holds the codes of two rows, not of two columns.
        pairs = layer.take("weight", (rows // 2, columns), ["U8", "I8"]).view(torch.int8)
        payload = INT4.pack(torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=1))
    elif format.element == FP4:
        payload = layer.take("weight", (*shape[:-1], shape[-1] // 2), ["U8"])
    else:
        payload = layer.take("weight", shape, ["I8" if format.element == INT8 else "F8_E4M3"])
    if format.is_microscaled:
        scale = layer.microscales("weight_scale", format.scale_shape(shape), format.scale_type)
    else:
        scale = layer.scale("weight_scale", format.scale_shape(shape))
    global_scale = layer.positive_scalar("weight_scale_2") if format.scale_type == "fp8" else None
    return PackedWeight(payload, scale, global_scale, None, shape, format, dtype)
