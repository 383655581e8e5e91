"""``quant_method: mxfp4``, as gpt-oss is published: the experts in MXFP4, and everything else in float."""

from __future__ import annotations

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.detection.experts.packed import ExpertWeights, as_expert_weights
from trt_quant.detection.experts.routed import is_experts, projections_of
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.formats import MXFP4, PackedWeight


class Mxfp4(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        names = projections_of(layer.module) if is_experts(layer.module) else ()
        return {name: LayerQuantization(_read(layer, name)) for name in names if f"{name}_blocks" in layer}


def _read(layer: QuantizedLayer, name: str) -> ExpertWeights:
    empty, transposed = layer.module.get_parameter(name), bool(layer.module.is_transposed)
    shape = tuple((empty.mT if transposed else empty).shape)
    blocks = MXFP4.scale_shape(shape)
    payload = layer.take(f"{name}_blocks", (*blocks, MXFP4.block[-1] // 2), ["U8"])
    scale = layer.microscales(f"{name}_scales", blocks, "e8m0")
    stack = PackedWeight(payload, scale, None, None, shape, MXFP4, empty.dtype)
    return as_expert_weights(stack, shape[0], transposed=transposed)
