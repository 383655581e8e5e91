"""trt_quant's own layout, for what compressed-tensors can't express: each layer's buffers as they are."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method, QuantizedLayer
from trt_quant.checkpoints.skeleton import as_linear
from trt_quant.common.text import first_line
from trt_quant.detection.experts.packed import as_expert_weights
from trt_quant.detection.experts.routed import is_experts
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight, attach_input_quantizer, state
from trt_quant.formats.attach import PACKED_SUFFIX

NAME, _VERSION = "trt-quant", 1
TABLES = "table_scales.json"
"""Beside a compressed-tensors checkpoint: the scales of the tables and heads that it stores as floats."""


class Layout(NamedTuple):
    """The ``quantization_config``, the tensors of the packed weights, and the content of `TABLES`."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    tables: dict[str, Any]


class Packed(NamedTuple):
    """A packed parameter of a module. `is_tied` says that the loader takes it from another module."""

    path: str
    module: nn.Module
    parameter: str
    weight: PackedWeight
    quantizer: InputQuantizer | None
    is_tied: bool


def ties_of(model: nn.Module) -> dict[str, str]:
    """Return the source of each tied weight. diffusers ties none."""
    return getattr(model, "all_tied_weights_keys", {})


def packed_parameters(model: Any) -> Iterator[Packed]:
    for path, module in model.named_modules(remove_duplicate=False):
        for child, weight in module._modules.items():
            if isinstance(weight, PackedWeight):
                parameter = child.removesuffix(PACKED_SUFFIX)
                source = ties_of(model).get(f"{path}.{parameter}")
                holder, _, name = (source or "").rpartition(".")
                is_tied = (
                    bool(source) and model.get_submodule(holder)._modules.get(name + PACKED_SUFFIX) is weight
                )
                yield Packed(path, module, parameter, weight, module._modules.get("input_quantizer"), is_tied)


def block_quantizers(model: nn.Module) -> dict[str, InputQuantizer]:
    """Return the quantizers at the entry of modules with no weight of their own, such as residual blocks."""
    return {
        path: quantizer
        for path, module in model.named_modules()
        if isinstance(quantizer := module._modules.get("input_quantizer"), InputQuantizer)
        and f"weight{PACKED_SUFFIX}" not in module._modules
    }


def layout_of(model: Any) -> Layout:
    layers: dict[str, dict[str, Any]] = {}
    tensors: dict[str, Tensor] = {}
    blocks = {}
    for one in packed_parameters(model):
        entry, parts = state.describe(one.weight)
        if one.quantizer is not None:
            entry["input"], own = state.describe(one.quantizer)
            parts |= {f"input_{part}": tensor for part, tensor in own.items()}
        elif one.is_tied:
            continue
        layers.setdefault(one.path, {})[one.parameter] = entry
        tensors |= {
            f"{one.path}.{_key(one.parameter, part)}": tensor.clone() for part, tensor in parts.items()
        }
    for path, quantizer in block_quantizers(model).items():
        entry, parts = state.describe(quantizer)
        blocks[path] = {**entry, "values": {part: tensor.tolist() for part, tensor in parts.items()}}
    return Layout(
        {"quant_method": NAME, "version": _VERSION, "layers": layers, "blocks": blocks}, tensors, {}
    )


def _key(parameter: str, part: str) -> str:
    # Flat bytes under the weight's own name make other loaders fail on its shape, and not compute nonsense.
    return parameter if part == "payload" else f"{parameter}_{part}"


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
                values = {part: torch.tensor(numbers) for part, numbers in entry["values"].items()}
                attach_input_quantizer(modules[path], state.quantizer_from(entry, values.__getitem__))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise self._blocks.error(path, f"can't be read ({first_line(error)})") from error

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        recipes = {}
        for parameter, entry in self._layers.child(layer.name).values.items():

            def take(part: str, side: str = "", parameter: str = parameter) -> Tensor:
                return layer.take(_key(parameter, side + part))

            try:
                weight = state.weight_from(entry, take, torch.float32)
                given = entry.get("input")
                quantizer = given and state.quantizer_from(given, functools.partial(take, side="input_"))
            except TrtQuantError as error:
                raise error if error.where else layer.error(parameter, f"is unfit: {error.cause}") from None
            except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
                raise self._layers.error(layer.name, f"can't be read ({first_line(error)})") from error
            if is_experts(layer.module):
                weight = as_expert_weights(
                    weight, weight.shape[0], transposed=bool(layer.module.is_transposed)
                )
            recipes[parameter] = LayerQuantization(weight, quantizer)
        return recipes
