"""``quant_method: fp8``, as DeepSeek and Qwen publish it, and as transformers and AutoFP8 write it."""

from __future__ import annotations

import torch

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.checkpoints.shards import FLOAT_TYPES
from trt_quant.detection.experts.routed import is_experts, projections_of
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.formats import FP8, MXFP8, PER_ROW, WHOLE, Format, InputQuantizer, PackedWeight, RuntimeScale

_ONLY = {"fmt": "e4m3", "expert_dtype": "fp8"}


class Fp8(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        for key, wanted in _ONLY.items():
            if (found := settings.get(key, str, wanted)).lower() != wanted:
                raise settings.error(
                    key, f"is {found!r}, which can't be read", f"Use a checkpoint in {wanted}."
                )
        scheme = settings.get("activation_scheme", str, "dynamic").lower()
        if scheme not in ("dynamic", "static"):
            raise settings.error("activation_scheme", f"is {scheme!r}, not 'dynamic' or 'static'")
        block = settings.get("weight_block_size", list, None)
        if block is not None and (
            len(block) != 2 or not all(type(size) is int and size > 0 for size in block)
        ):
            raise settings.error("weight_block_size", "must be two positive integers")
        self._block, self._is_static = block and tuple(block), scheme == "static"
        self._in_powers_of_two = settings.get("scale_fmt", str, "float") == "ue8m0"
        self.quantizes_kv_cache = bool(settings.values.get("kv_cache_scheme"))

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        if is_experts(layer.module):
            return {
                name: self._read(layer, name, f"{name}_scale_inv", f"{name}_activation_scale")
                for name in projections_of(layer.module)
                if layer.has_codes(name)
            }
        if not layer.has_codes():
            return {}
        # Despite its name, weight_scale_inv multiplies the codes.
        scale = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"
        return {
            "weight": self._read(
                layer, "weight", scale, "input_scale" if "input_scale" in layer else "activation_scale"
            )
        }

    def _read(
        self, layer: QuantizedLayer, name: str, scale_name: str, input_scale_name: str
    ) -> LayerQuantization:
        empty = layer.module.get_parameter(name)
        shape, stored = tuple(empty.shape), layer.stored_shape(scale_name)
        block = self._block or (PER_ROW if shape[-2] in stored[-2:] and len(shape) == 2 else (WHOLE, WHOLE))
        format = Format(FP8, (1,) * (len(shape) - 2) + block)
        if layer.shards.entries[layer.keys[scale_name]].dtype in FLOAT_TYPES:
            scale = layer.scale(scale_name, format.scale_shape(shape))
        else:
            scale = (
                layer.microscales(scale_name, format.scale_shape(shape), "e8m0")
                .view(torch.float8_e8m0fnu)
                .float()
            )
        weight = PackedWeight(
            layer.take(name, shape, ["F8_E4M3"]), scale, None, None, shape, format, empty.dtype
        )
        return LayerQuantization(weight, self._input(layer, input_scale_name))

    def _input(self, layer: QuantizedLayer, scale_name: str) -> InputQuantizer | None:
        if self._is_static:
            scale = self.input_scale(layer, scale_name)
            return None if scale is None else InputQuantizer(Format(FP8), scale=scale)
        extent = self._block[1] if self._block else WHOLE
        if self._in_powers_of_two and self._block:
            return InputQuantizer(MXFP8.replace(block=(1, extent)))
        return InputQuantizer(Format(FP8, (1, extent), runtime=True), rule=RuntimeScale())
