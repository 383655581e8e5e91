"""Which attributes a snapshot keeps of each kind of layer, and what TensorRT calls them.

The names on the left end up in saved files, so they must never change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trt_quant.simulator.network import Layer


class Attribute(NamedTuple):
    name: str
    source: str
    # TensorRT logs an error when an attribute that is not in use is read.
    is_in_use: Callable[[Layer], bool] = lambda layer: True


# Other kinds and types are TensorRT's names in lower case.
KIND_NAMES = {"ATTENTION_OUTPUT": "attention"}
DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def _same(*names: str) -> list[Attribute]:
    return [Attribute(name, name) for name in names]


def _has_input(layer: Layer, index: int) -> bool:
    return index < len(layer.inputs) and layer.inputs[index] is not None


def _or_input(name: str, index: int) -> Attribute:
    """An attribute whose place a run-time input can take."""
    return Attribute(name, name, lambda layer: not _has_input(layer, index))


def _nd(*names: str) -> list[Attribute]:
    return [Attribute(name, f"{name}_nd") for name in names]


_PADDING = _same("pre_padding", "post_padding", "padding_mode")
_CONVOLUTION = [
    *_same("num_output_maps", "num_groups"),
    *_nd("kernel_size", "stride", "dilation"),
    *_PADDING,
    _or_input("kernel", 1),
    _or_input("bias", 2),
]
_QUANTIZATION = _same("axis", "block_shape", "to_type")
_LOOP = Attribute("region", "loop")
_CONDITIONAL = Attribute("region", "conditional")

# Kind -> TensorRT's class, and the attributes. Kinds that have no attributes need no entry.
LAYER_TABLE: dict[str, tuple[str, list[Attribute]]] = {
    "activation": ("IActivationLayer", [Attribute("op", "type"), *_same("alpha", "beta")]),
    "assertion": ("IAssertionLayer", _same("message")),
    "attention": (
        "IAttentionOutputLayer",
        [
            *_same("norm_op", "causal_kind", "query_form", "key_value_form"),
            Attribute(
                "normalization_quantize_to_type",
                "normalization_quantize_to_type",
                lambda layer: _has_input(layer, 4),
            ),
        ],
    ),
    "cast": ("ICastLayer", _same("to_type")),
    "concatenation": ("IConcatenationLayer", _same("axis")),
    "condition": ("IConditionLayer", [_CONDITIONAL]),
    "conditional_input": ("IIfConditionalInputLayer", [_CONDITIONAL]),
    "conditional_output": ("IIfConditionalOutputLayer", [_CONDITIONAL]),
    "constant": ("IConstantLayer", _same("shape", "weights")),
    "convolution": ("IConvolutionLayer", _CONVOLUTION),
    "cumulative": ("ICumulativeLayer", _same("op", "exclusive", "reverse")),
    "deconvolution": ("IDeconvolutionLayer", _CONVOLUTION),
    "dequantize": ("IDequantizeLayer", _QUANTIZATION),
    "dynamic_quantize": ("IDynamicQuantizeLayer", [*_QUANTIZATION, *_same("block_size", "scale_type")]),
    "einsum": ("IEinsumLayer", _same("equation")),
    "elementwise": ("IElementWiseLayer", _same("op")),
    "fill": (
        "IFillLayer",
        [
            Attribute("op", "operation"),
            *_same("to_type"),
            _or_input("shape", 0),
            _or_input("alpha", 1),
            _or_input("beta", 2),
        ],
    ),
    "gather": ("IGatherLayer", _same("mode", "axis", "num_elementwise_dims")),
    "grid_sample": ("IGridSampleLayer", _same("interpolation_mode", "align_corners", "sample_mode")),
    "iterator": ("IIteratorLayer", [_LOOP, *_same("axis", "reverse")]),
    "kv_cache_update": ("IKVCacheUpdateLayer", _same("cache_mode", "update_form")),
    "loop_output": ("ILoopOutputLayer", [_LOOP, Attribute("mode", "kind"), *_same("axis")]),
    "lrn": ("ILRNLayer", _same("window_size", "alpha", "beta", "k")),
    "matrix_multiply": ("IMatrixMultiplyLayer", _same("op0", "op1")),
    "non_zero": ("INonZeroLayer", _same("indices_type")),
    "normalization": ("INormalizationLayer", _same("axes", "epsilon", "num_groups")),
    "one_hot": ("IOneHotLayer", _same("axis")),
    "padding": ("IPaddingLayer", _nd("pre_padding", "post_padding")),
    "pooling": (
        "IPoolingLayer",
        [
            Attribute("op", "type"),
            *_nd("window_size", "stride"),
            *_PADDING,
            *_same("blend_factor", "average_count_excludes_padding"),
        ],
    ),
    "quantize": ("IQuantizeLayer", _QUANTIZATION),
    "recurrence": ("IRecurrenceLayer", [_LOOP]),
    "reduce": ("IReduceLayer", _same("op", "axes", "keep_dims")),
    "resize": (
        "IResizeLayer",
        [
            _or_input("shape", 1),
            Attribute(
                "scales", "scales", lambda layer: not (_has_input(layer, 1) or "shape" in layer.attributes)
            ),
            *_same("resize_mode", "coordinate_transformation", "selector_for_single_pixel"),
            *_same("nearest_rounding", "exclude_outside", "cubic_coeff"),
        ],
    ),
    "reverse_sequence": ("IReverseSequenceLayer", _same("batch_axis", "sequence_axis")),
    "rotary_embedding": ("IRotaryEmbeddingLayer", _same("interleaved", "rotary_embedding_dim")),
    "scale": ("IScaleLayer", _same("mode", "channel_axis", "shift", "scale", "power")),
    "scatter": ("IScatterLayer", _same("mode", "axis")),
    "shuffle": (
        "IShuffleLayer",
        [*_same("first_transpose", "second_transpose", "zero_is_placeholder"), _or_input("reshape_dims", 1)],
    ),
    "slice": (
        "ISliceLayer",
        [
            *_same("mode"),
            _or_input("start", 1),
            _or_input("shape", 2),
            _or_input("stride", 3),
            _or_input("axes", 5),
        ],
    ),
    "softmax": ("ISoftMaxLayer", _same("axes")),
    "topk": ("ITopKLayer", [*_same("op", "axes", "indices_type"), _or_input("k", 1)]),
    "trip_limit": ("ITripLimitLayer", [_LOOP, Attribute("limit", "kind")]),
    "unary": ("IUnaryLayer", _same("op")),
}
