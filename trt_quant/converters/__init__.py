"""Our converters. Importing this package puts them in Torch-TensorRT's registry, above the stock ones."""

from trt_quant.converters import canonical, elementwise, layers, quantize_op, resize

__all__ = ["canonical", "elementwise", "layers", "quantize_op", "resize"]
