"""Quantization schemes: which a recipe allows for a group of layers on a target, and their estimated time."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from trt_quant.formats import Format
from trt_quant.quantization import rtn
from trt_quant.quantization.calibration import LayerGroup
from trt_quant.quantization.recipe import AUTO
from trt_quant.targets import capabilities, cost, limits
from trt_quant.targets.cost import LAUNCH_MS
from trt_quant.targets.quirks import Quirk
from trt_quant.targets.toolchain import Toolchain


@dataclass(frozen=True)
class Scheme:
    """A name in `rtn.FORMATS`, and whether the layer's input is quantized to the same element type."""

    weight_format: str
    quantizes_input: bool = False

    @property
    def format(self) -> Format:
        return rtn.FORMATS[self.weight_format]


FLOAT = Scheme(rtn.FLOAT)
SCHEMES = {
    "int8": Scheme("int8"),
    "fp8": Scheme("fp8"),
    "int4": Scheme("int4/64"),
    "nvfp4": Scheme("nvfp4"),
    "w8a8": Scheme("int8", True),
    "w8a8-fp8": Scheme("fp8", True),
    "w4a4-nvfp4": Scheme("nvfp4", True),
}
_INT8, _W8A8, _FP8 = SCHEMES["int8"], SCHEMES["w8a8"], SCHEMES["w8a8-fp8"]
_FALLBACKS = {
    "int4": [_INT8],
    "nvfp4": [_INT8],
    "w8a8": [_INT8],
    "w8a8-fp8": [_INT8],
    "w4a4-nvfp4": [_FP8, _INT8],
}

# A quantized layer fuses no epilogue. In a transformer most epilogues join a neighbouring kernel, and this
# share of the outputs takes one more trip through memory, going by the kernel lists of BERT and ViT.
_EXTRA_TRIPS = {"weight-only": 0.6, "matmul": 0.2}
# Bytes that are stored but not read cost no time. Between equal times, the fewer bytes win.
_WEIGHT_OF_STORAGE = 1e-3


def candidates(
    group: LayerGroup, recipe: str, toolchain: Toolchain | None, *, weights_only: bool
) -> list[Scheme]:
    """Return the schemes that the recipe allows for the group, from the fewest bits to float."""
    weight = group.weights[0]
    if weight.stays_float:
        return [FLOAT]
    if weight.is_stack:
        # An engine dequantizes the selected experts, so they are always weight-only.
        narrowest = Scheme(SCHEMES["int4" if recipe == AUTO else recipe].weight_format)
        return list(dict.fromkeys([narrowest, _INT8, FLOAT]))
    if recipe != AUTO and not SCHEMES[recipe].quantizes_input:
        scheme = SCHEMES[recipe]
        is_sensitive = weight.is_table or weight.is_head
        if scheme.format.element.bits == 4 and (is_sensitive or weight.kind != "matrix"):
            return [_INT8, FLOAT]
        return [scheme, *_FALLBACKS.get(recipe, ()), FLOAT]
    assert toolchain is not None
    if recipe == AUTO:
        wanted = [SCHEMES["w4a4-nvfp4"], SCHEMES["int4"], _W8A8, _FP8, _INT8]
    else:
        wanted = [SCHEMES[recipe], *_FALLBACKS[recipe]]
    if weights_only or weight.is_table or weight.is_head or group.statistics is None:
        # A layer that the calibration data never reaches keeps 8 bits too.
        is_unseen = group.statistics is None and not weight.is_table
        is_sensitive = is_unseen or weight.is_table or weight.is_head
        wanted = [_INT8] if is_sensitive else [scheme for scheme in wanted if not scheme.quantizes_input]
    return [*(scheme for scheme in wanted if _has_kernel(group, scheme, toolchain)), FLOAT]


def with_group_size(scheme: Scheme, size: int | None) -> Scheme:
    return Scheme(f"int4/{size}") if size and scheme == SCHEMES["int4"] else scheme


def _has_kernel(group: LayerGroup, scheme: Scheme, toolchain: Toolchain) -> bool:
    """Whether the target has a kernel that reads the group's packed weights directly."""
    return capabilities.has_type(scheme.format.family, toolchain.oldest, toolchain.rtx) and not any(
        _lacks_kernel(group, index, scheme, toolchain) for index in range(len(group.weights))
    )


def _lacks_kernel(group: LayerGroup, index: int, scheme: Scheme, toolchain: Toolchain) -> object:
    weight, family = group.weights[index], scheme.format.family
    shape = weight.parameter.shape
    if weight.kind != "matrix":
        return (
            not scheme.quantizes_input
            or capabilities.missing_kernel(family, "convolution", toolchain)
            or limits.why_convolution_stays_float(
                shape, family, groups=weight.groups, transposed=weight.transposed
            )
        )
    if weight.layers and limits.why_matmul_stays_float(*shape):
        return True
    if scheme.quantizes_input:
        return capabilities.missing_kernel(family, "matmul", toolchain)
    return scheme.format.is_microscaled or (family == "fp8" and Quirk.FOLDED_FP8 in toolchain.quirks)


def estimate_ms(
    group: LayerGroup,
    scheme: Scheme,
    toolchain: Toolchain,
    batches: int,
    *,
    decoding: bool,
    alone: bool = False,
) -> float:
    """Estimate the group's time in one call of the model, with no build.

    The launch that every scheme needs is left out. When `decoding`, each matmul has one row. `alone`
    leaves out what a format adds to the kernels around the layer.
    """
    kernel_ms, first = functools.partial(cost.estimate_ms, toolchain.gpu), group.weights[0]
    values = sum(weight.parameter.numel() for weight in group.weights)
    stored = values * _bytes_for_each_value(scheme)
    storage_ms = _WEIGHT_OF_STORAGE * (kernel_ms(stored) - LAUNCH_MS)
    if first.is_table and not first.layers:
        return storage_ms
    channels = [weight.parameter.shape[int(weight.transposed)] for weight in group.weights]
    calls = len(group.usage.tensors)
    if decoding or not calls:
        rows, inputs = 1.0, values / sum(channels)
    else:
        rows, inputs = group.usage.outputs / calls / channels[0], group.usage.inputs / calls
    outputs = rows * sum(channels)
    precision = scheme.format.element.name if scheme.quantizes_input else "float16"
    input_bytes = inputs * (_bytes_for_each_value(scheme) if scheme.quantizes_input else 2)
    time = kernel_ms(stored + input_bytes + 2 * outputs, rows * values, precision) - LAUNCH_MS
    if scheme != FLOAT and not alone:
        kind = (
            "convolution" if first.kind != "matrix" else "matmul" if scheme.quantizes_input else "weight-only"
        )
        has_epilogue = group.usage.has_bias or scheme.quantizes_input
        if kind == "convolution" or (has_epilogue and group.usage.is_without_norms):
            time += kernel_ms(4 * outputs)
        else:
            time += kernel_ms(4 * outputs * _EXTRA_TRIPS[kind]) - LAUNCH_MS
    if scheme.quantizes_input and group.usage.reads_argument and not alone:
        time += kernel_ms(2 * inputs + input_bytes)
    return time * (calls / batches if calls else 1) + (0 if alone else storage_ms)


def _bytes_for_each_value(scheme: Scheme) -> float:
    if scheme == FLOAT:
        return 2
    format = scheme.format
    scales = (1 if format.is_microscaled else 2) / format.block[-1] if format.is_blocked else 0
    return format.element.bits / 8 + scales
