"""Quantization formats as data, and their one reference implementation in torch."""

from trt_quant.formats.activation import InputQuantizer, RuntimeScale
from trt_quant.formats.attach import attach_input_quantizer, attach_weight
from trt_quant.formats.element import FP4, FP8, INT4, INT8, Element
from trt_quant.formats.format import MXFP4, MXFP8, NVFP4, PER_ROW, PER_TENSOR, WHOLE, Format
from trt_quant.formats.weight import PackedWeight

__all__ = [
    "FP4",
    "FP8",
    "INT4",
    "INT8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "PER_ROW",
    "PER_TENSOR",
    "WHOLE",
    "Element",
    "Format",
    "InputQuantizer",
    "PackedWeight",
    "RuntimeScale",
    "attach_input_quantizer",
    "attach_weight",
]
