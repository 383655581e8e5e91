"""trt_quant's own layout, for what compressed-tensors can't express: a serialized `QuantizationState`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.checkpoints.skeleton import as_linear
from trt_quant.common.text import first_line
from trt_quant.detection.experts.packed import as_expert_weights
from trt_quant.detection.experts.routed import is_experts
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.errors import TrtQuantError
from trt_quant.formats import attach_input_quantizer
from trt_quant.formats.state import MALFORMED, QuantizationState, read_block, read_layer

METHOD, _VERSION = "trt-quant", 1


def layout_of(state: QuantizationState) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the ``quantization_config`` and the tensors for the state's weights and input quantizers."""
    description, tensors = QuantizationState(state.weights, state.inputs).serialize()
    entries = {key: description[key] for key in ("layers", "blocks")}
    return {"quant_method": METHOD, "version": _VERSION, **entries}, tensors


class OwnLayout(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if (version := settings.get("version", int)) != _VERSION:
            raise settings.error(
                "version", f"is {version}, which is newer than {_VERSION}", "Upgrade trt-quant."
            )
        self._layers, self._blocks = settings.child("layers"), settings.child("blocks")

    def prepare(self, model: nn.Module) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        for owner in (self._layers, self._blocks):
            if unknown := sorted(owner.values.keys() - modules.keys()):
                raise owner.error(unknown[0], f"is no module of {type(model).__name__}")
        for path in self._layers.values:
            as_linear(modules[path])
        for path, entry in self._blocks.values.items():
            try:
                attach_input_quantizer(modules[path], read_block(entry))
            except MALFORMED as error:
                raise self._blocks.error(path, f"can't be read ({first_line(error)})") from error

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        found = {}
        for parameter, entry in self._layers.child(layer.name).values.items():
            try:
                weight, quantizer = read_layer(entry, parameter, layer.take)
            except TrtQuantError as error:
                raise error if error.where else layer.error(parameter, f"is unfit: {error.cause}") from None
            except MALFORMED as error:
                raise self._layers.error(layer.name, f"can't be read ({first_line(error)})") from error
            if is_experts(layer.module):
                weight = as_expert_weights(
                    weight, weight.shape[0], transposed=bool(layer.module.is_transposed)
                )
            found[parameter] = LayerQuantization(weight, quantizer)
        return found
