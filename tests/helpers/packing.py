"""Packs a model's weights by round-to-nearest, with no calibration and no change of type."""

import copy

from torch import nn

from trt_quant.formats import FP8, INT4, INT8, NVFP4, PER_ROW, WHOLE, Format, PackedWeight, attach_weight


class _InputsFirst(PackedWeight):
    """For GPT-2's ``Conv1D``, which holds the transpose of a linear layer's weight."""

    def forward(self):
        return super().forward().t()


def _pack_matrix(values, family, kind=PackedWeight):
    if family == "nvfp4":
        return kind.quantize(values, NVFP4, values.abs().max().float() / (NVFP4.high * FP8.high))
    if family == "int4":
        block = next((size for size in (128, 64) if values.shape[1] % size == 0), 32)
        return kind.quantize(values, Format(INT4, (1, block)))
    return kind.quantize(values, Format({"int8": INT8, "fp8": FP8}[family], PER_ROW))


def _pack(module, family):
    if isinstance(module, nn.Linear | nn.Embedding):
        return _pack_matrix(module.weight.detach(), family)
    if type(module).__name__ == "Conv1D":
        return _pack_matrix(module.weight.detach().t().contiguous(), family, _InputsFirst)
    if isinstance(module, nn.modules.conv._ConvNd):
        block = tuple(1 if axis == module.transposed else WHOLE for axis in range(module.weight.dim()))
        return PackedWeight.quantize(module.weight.detach(), Format(FP8 if family == "fp8" else INT8, block))
    return None


def with_packed_weights(model, family):
    """A copy in "int8", "fp8", "int4" or "nvfp4". Ties are kept, and convolutions get at least 8 bits."""
    model, packed = copy.deepcopy(model).eval(), {}
    for module in list(model.modules()):
        weight = module._parameters.get("weight")
        if weight is not None and weight not in packed:
            packed[weight] = _pack(module, family)
        if packed.get(weight) is not None:
            attach_weight(module, packed[weight].eval())
    return model
