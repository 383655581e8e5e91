"""Everything that touches Torch-TensorRT's private names.

Importing this package loads Torch-TensorRT, with or without a GPU.
"""

from trt_quant.upstream.loading import load_torch_tensorrt

torch_tensorrt, trt = load_torch_tensorrt()

IS_RTX: bool = torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx

__all__ = ["IS_RTX", "torch_tensorrt", "trt"]
