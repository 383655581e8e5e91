"""Compile quantized PyTorch models to TensorRT engines that stay quantized."""

from trt_quant.errors import TrtQuantError

__all__ = ["TrtQuantError"]
