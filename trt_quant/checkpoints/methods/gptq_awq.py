"""GPTQ, AWQ and AutoRound: unsigned values and zero points in 32-bit words, with the weight transposed."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor, nn

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import (
    Method,
    QuantizedLayer,
    centred,
    column_order,
    integer_format,
    unpack,
    words_for,
)
from trt_quant.checkpoints.skeleton import as_linear
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.formats import WHOLE, InputQuantizer, PackedWeight, attach_input_quantizer

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]

# By the name after "auto_round:". Only AutoGPTQ's layout stores each zero point less one.
_LAYOUTS = {"auto_gptq": "gptq", "gptq": "gptq", "auto_awq": "awq", "awq": "awq"}
_LAYOUTS |= dict.fromkeys(("auto_round", "gptqmodel", "exllamav2", "tritonv2"), "gptq_v2")
_REMEDY = "Export integer weights with float activations, or use the format llm_compressor."


class GptqLayout(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
        layout = "marlin" if settings.get("is_marlin_format", bool, False) else settings.get(key, str, "gptq")
        if layout.lower() not in ("gptq", "gptq_v2"):
            remedy = 'Use a checkpoint in the "gptq" or "gptq_v2" format.'
            raise settings.error(key, f"is {layout!r}, a kernel's own layout that can't be read", remedy)
        self._zeros_are_less_one = layout.lower() == "gptq"
        self._by_gptqmodel = "gptqmodel" in str(settings.child("meta").values.get("quantizer"))

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        if not _is_quantized(layer):
            return {}
        settings = self._settings_for(layer)
        bits, group_size = settings.get("bits", int), _group_size(settings, "group_size")
        if bits not in (2, 3, 4, 8):
            raise settings.error("bits", f"is {bits}, not 2, 3, 4 or 8")
        (rows, columns), groups = layer.matrix_shape, _group_count(layer, group_size)
        codes = unpack(layer.take("qweight", (words_for(columns, bits), rows), ["I32"]).T, bits, columns)
        zeros = self._zeros(layer.take("qzeros", (groups, words_for(rows, bits)), ["I32"]), bits, rows)
        order = column_order(layer, "g_idx", group_size)
        if order is None:
            if settings.get("desc_act", bool, False) and group_size != WHOLE and "g_idx" not in layer:
                raise layer.error("g_idx", "is missing, though desc_act is true")
            return {"weight": LayerQuantization(_weight(layer, codes, zeros.T, bits, group_size))}
        weight = _weight(layer, codes[:, order], zeros.T, bits, group_size)
        return {"weight": LayerQuantization(weight, InputQuantizer(order=order))}

    def _settings_for(self, layer: QuantizedLayer) -> Settings:
        """Return the layer's settings, with the first matching override in ``dynamic`` applied."""
        settings, overrides = self._settings, self._settings.child("dynamic")
        for pattern in overrides.values:
            if settings.matches("dynamic", pattern.removeprefix("+:"), layer.stored_name):
                return Settings(
                    settings.file, settings.values | overrides.child(pattern).values, settings.prefix
                )
        return settings

    def _zeros(self, words: Tensor, bits: int, count: int) -> Tensor:
        if not self._zeros_are_less_one:
            return unpack(words, bits, count)
        if self._by_gptqmodel and 32 % bits == 0:
            # It subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            ones = sum(1 << shift for shift in range(0, 32, bits))
            return unpack((words.long() + ones).to(torch.int32), bits, count)
        return (unpack(words, bits, count) + 1) % 2**bits


class AwqLayout(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        remedy = 'Use a 4-bit checkpoint in the "gemm" layout.'
        # AutoAWQ's own file has other names than config.json.
        bits, group = ("w_bit", "q_group_size") if "w_bit" in settings.values else ("bits", "group_size")
        for key in ("version", "format"):
            if (layout := settings.get(key, str, "gemm")).lower() != "gemm":
                raise settings.error(key, f"is {layout!r}, a layout that can't be read", remedy)
        if settings.get(bits, int) != 4:
            raise settings.error(bits, f"is {settings.get(bits, int)}", remedy)
        self._group_size = _group_size(settings, group)
        self._widths: set[int] = set()

    def prepare(self, model: nn.Module) -> None:
        self._widths = {size for weight in model.parameters() if weight.dim() == 2 for size in weight.shape}

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        if not _is_quantized(layer):
            if list(layer.keys) == ["scales"] and not list(layer.module.parameters()):
                self._divide_activation(layer)
            return {}
        rows, columns = layer.matrix_shape

        def fields(part: str, count: int) -> Tensor:
            words = layer.take(part, (count, words_for(rows, 4)), ["I32"])
            nibbles = unpack(words, 4, words.shape[1] * 8).unflatten(1, (-1, 8))
            return nibbles[..., _AWQ_NIBBLES].flatten(1)[:, :rows].T

        codes, zeros = fields("qweight", columns), fields("qzeros", _group_count(layer, self._group_size))
        return {"weight": LayerQuantization(_weight(layer, codes, zeros, 4, self._group_size))}

    def _divide_activation(self, layer: QuantizedLayer) -> None:
        """AWQ can't fold a scale through an activation function, so it divides the function's result."""
        scales = layer.scale("scales", (math.prod(layer.stored_shape("scales")),)).float()
        if len(scales) not in self._widths or not scales.all():
            raise layer.error("scales", f"has {len(scales)} values, which fit no layer or include a zero")
        attach_input_quantizer(layer.module, InputQuantizer(), InputQuantizer(pre_scale=1 / scales))


def _is_quantized(layer: QuantizedLayer) -> bool:
    if "qweight" not in layer and "qzeros" not in layer:
        return False
    as_linear(layer.module)
    return True


def _group_size(settings: Settings, key: str) -> int:
    return WHOLE if settings.get(key, int) == -1 else settings.size(key)


def _group_count(layer: QuantizedLayer, group_size: int) -> int:
    return 1 if group_size == WHOLE else -(-layer.shape[1] // group_size)


def _weight(layer: QuantizedLayer, codes: Tensor, zeros: Tensor, bits: int, group_size: int) -> PackedWeight:
    rows, groups = zeros.shape
    scale = layer.scale("scales", (groups, rows)).T.contiguous()
    format = integer_format(bits, (1, WHOLE if groups == 1 else group_size))
    zero_point = centred(zeros, bits).contiguous()
    return PackedWeight.from_codes(
        centred(codes, bits), scale, format, layer.weight.dtype, zero_point=zero_point
    )


class AutoRound(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        key = (
            "backend"
            if "packing_format" not in settings.values and "backend" in settings.values
            else "packing_format"
        )
        packing = settings.get(key, str, "auto_round:auto_gptq")
        if (layout := _LAYOUTS.get(packing.removeprefix("auto_round:").partition(":")[0])) is None:
            raise settings.error(key, f"is {packing!r}, a layout that can't be read", _REMEDY)
        _check_scheme(settings)
        self._settings, self._layout = settings, layout

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        if "qweight" not in layer:
            return {}
        own = self._settings_for(layer)
        _check_scheme(own)
        values = {key: own.values.get(key) for key in ("bits", "group_size")}
        if self._layout == "awq":
            return AwqLayout(Settings(own.file, values, own.prefix)).read(layer)
        return GptqLayout(Settings(own.file, values | {"format": self._layout}, own.prefix)).read(layer)

    def _settings_for(self, layer: QuantizedLayer) -> Settings:
        """Return the settings with the layer's entry of ``extra_config``, by name or else by pattern."""
        settings, overrides = self._settings, self._settings.child("extra_config")
        names = layer.stored_name, layer.name
        keys = [name for name in names if name in overrides.values] or [
            pattern
            for pattern in overrides.values
            if re.search(r"[*+?\\\[(|^$]", pattern)
            and any(settings.matches("extra_config", f".*?(?:{pattern})", name) for name in names)
        ]
        return Settings(
            settings.file,
            settings.values | (overrides.child(keys[0]).values if keys else {}),
            settings.prefix,
        )


def _check_scheme(settings: Settings) -> None:
    if not (kind := settings.get("data_type", str, "int")).startswith("int"):
        raise settings.error("data_type", f"is {kind!r}, which can't be read", _REMEDY)
    if (bits := settings.get("act_bits", int, 16)) < 16:
        raise settings.error("act_bits", f"is {bits}, which can't be read", _REMEDY)
    if settings.values.get("rotation_config"):
        raise settings.error(
            "rotation_config", "asks for a rotation, which can't be read", "Export without it."
        )
