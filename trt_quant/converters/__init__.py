"""Our converters. Importing this package puts them in Torch-TensorRT's registry, above the stock ones."""

from trt_quant.converters import canonical, layers, quantize_op

__all__ = ["canonical", "layers", "quantize_op"]
