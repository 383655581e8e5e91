"""Folds smoothing scales into the modules before their layers, for a layout that has no place for them.

`quantization.folding` has shown where that changes no output. Loading takes the scales out again.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trt_quant.formats import InputQuantizer, PackedWeight, attach_input_quantizer
from trt_quant.formats.attach import PACKED_SUFFIX, input_quantizer_of
from trt_quant.formats.smoothing import absolute_path, scaled
from trt_quant.formats.state import QuantizationState

_SCALE = f"weight{PACKED_SUFFIX}.scale"


class Folded(NamedTuple):
    """A model's state and float tensors after folding, and what `unfold` needs."""

    state: QuantizationState
    floats: dict[str, Tensor]
    record: QuantizationState


def fold(state: QuantizationState, floats: dict[str, Tensor]) -> Folded:
    """Fold all the scales that can be. The others stay in their quantizers. No argument is changed."""
    folded = Folded(
        state.replace(weights=dict(state.weights), inputs=dict(state.inputs)),
        dict(floats),
        QuantizationState(input_scales=dict(state.input_scales), output_scales=dict(state.output_scales)),
    )
    folds = {tuple(absolute_path(path, layer) for path in one.fold) for layer, one in state.inputs.items()}
    for target, *layers in sorted(filter(None, folds)):
        # The user may have put a float layer back.
        found = [getattr(state.inputs.get(layer), "pre_scale", None) for layer in layers]
        if all(one is not None and torch.equal(one, found[0]) for one in found):  # type: ignore[arg-type]
            _fold_one(folded, target, layers, found[0])  # type: ignore[arg-type]
    return folded


def _fold_one(folded: Folded, target: str, layers: list[str], scales: Tensor) -> None:
    state, floats, record = folded
    weight, scale_key = state.weights.get(f"{target}.weight"), f"{target}.{_SCALE}"
    originals = {key: floats[key] for key in (f"{target}.weight", f"{target}.bias") if key in floats}
    if weight is not None:
        originals[scale_key] = weight.scale
    # FP16 block scales of an FP32 model would round the product.
    wide = weight and not weight.format.is_microscaled and weight.dtype == torch.float32
    products = {key: scaled(one.float() if wide else one, scales) for key, one in originals.items()}
    if not products or not all(one.float().isfinite().all() for one in products.values()):
        return
    if weight is not None:
        parts = weight.payload, products.pop(scale_key), weight.global_scale, weight.offset
        state.weights[f"{target}.weight"] = type(weight)(*parts, weight.shape, weight.format, weight.dtype)
    floats.update(products)
    for layer in layers:
        if (own := state.inputs.pop(layer)).format is not None:
            state.inputs[layer] = own.with_smoothing(None)
    record.input_scales.update(dict.fromkeys(layers, scales))
    record.output_scales[target], record.folds[target] = scales, layers
    record.unfolded.update(originals)


def fits(model: nn.Module, record: QuantizationState) -> bool:
    """Whether the model's tensors are the record's, folded. Another tool may have written over them."""
    tensors = model.state_dict()

    def is_folded(key: str, original: Tensor) -> bool:
        scales = record.output_scales[
            key.removesuffix(f".{_SCALE}") if key.endswith(_SCALE) else key.rpartition(".")[0]
        ]
        if (loaded := tensors.get(key)) is None or loaded.shape != original.shape:
            return False
        types = [torch.finfo(one.dtype) for one in (original, loaded)]
        precision, smallest = max(one.eps for one in types), max(one.smallest_normal for one in types)
        return torch.allclose(
            scaled(original.float(), scales), loaded.float(), precision, precision * smallest
        )

    return all(itertools.starmap(is_folded, record.unfolded.items()))


def unfold(model: nn.Module, record: QuantizationState) -> None:
    """Give a loaded model's layers their scales back, so that it is the model that was saved."""
    for target, layers in record.folds.items():
        module, scales = model.get_submodule(target), record.output_scales[target]
        for name, parameter in module.named_parameters(recurse=False):
            parameter.data = record.unfolded[f"{target}.{name}"].to(parameter.dtype)
        if isinstance(weight := module._modules.get(f"weight{PACKED_SUFFIX}"), PackedWeight):
            weight.scale = record.unfolded[f"{target}.{_SCALE}"]
        for path in layers:
            layer = model.get_submodule(path)
            quantizer = input_quantizer_of(layer) or InputQuantizer()
            attach_input_quantizer(layer, quantizer.with_smoothing(scales, path, [target, *layers]).eval())
