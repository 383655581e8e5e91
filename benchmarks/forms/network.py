"""A TensorRT network that is written by hand, with random constants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from trt_quant.signature.shapes import Range, ShapeRange
from trt_quant.signature.signature import TensorSpec
from trt_quant.upstream import trt
from trt_quant.upstream.building import NetworkBuilder, as_trt_type
from trt_quant.upstream.kernel_list import ListedKernel
from trt_quant.upstream.settings import make_settings
from trt_quant.upstream.toolchain import choose_toolchain


class Network:
    """A network with one FP16 input. Each method adds layers, and returns their result."""

    def __init__(self, target: str, shape: Sequence[int | Range]) -> None:
        sizes = ShapeRange.of(shape)
        symbols = tuple(f"s{axis}" if axis in sizes.dynamic_axes else None for axis in range(len(shape)))
        spec = TensorSpec(sizes.min_shape, sizes.opt_shape, sizes.max_shape, "x", torch.half, symbols)
        self._builder = NetworkBuilder([spec], make_settings({}), choose_toolchain(target)[0])
        self._net = self._builder.ctx.net
        self._kept: list[torch.Tensor] = []
        self.input = self._builder.inputs[0]

    def build(self, *outputs: Any) -> list[ListedKernel]:
        for output in outputs:
            self._net.mark_output(output)
        listed = self._builder.build().kernels
        return listed.kernels if listed else []

    def floats(self, shape: Sequence[int], dtype: torch.dtype = torch.half) -> Any:
        return self._constant((torch.rand(tuple(shape)) * 0.1 + 0.01).to(dtype), as_trt_type(dtype), shape)

    def weight(
        self, shape: Sequence[int], element: str, scales: Sequence[int], scale_type: torch.dtype = torch.half
    ) -> Any:
        """Codes and their dequantize. The scales' rank says whether they are per tensor, channel or block."""
        codes = torch.randint(100, (math.prod(shape) // (2 if element == "INT4" else 1),), dtype=torch.int8)
        packed = self._constant(codes, getattr(trt.DataType, element), shape)
        layer = self._net.add_dequantize(packed, self.floats(scales, scale_type), trt.DataType.HALF)
        if scales:
            layer.axis = len(scales) - 1
        return layer.get_output(0)

    def rounded(self, values: Any, element: str, scale_type: torch.dtype = torch.float32) -> Any:
        """A quantize and a dequantize with one scale."""
        scale = self.floats((), scale_type)
        codes = self._net.add_quantize(values, scale, getattr(trt.DataType, element)).get_output(0)
        return self._net.add_dequantize(codes, scale, trt.DataType.HALF).get_output(0)

    def linear(self, values: Any, weight: Any) -> Any:
        operation = trt.MatrixOperation
        return self._net.add_matrix_multiply(values, operation.NONE, weight, operation.TRANSPOSE).get_output(
            0
        )

    def convolution(self, values: Any, weight: Any, bias: Any = None) -> Any:
        outputs, _, *window = weight.shape
        layer = self._net.add_convolution_nd(values, outputs, window, trt.Weights())
        layer.padding_nd = [size // 2 for size in window]
        layer.set_input(1, weight)
        if bias is not None:
            layer.set_input(2, bias)
        return layer.get_output(0)

    def elementwise(self, name: str, first: Any, second: Any) -> Any:
        return self._net.add_elementwise(first, second, getattr(trt.ElementWiseOperation, name)).get_output(0)

    def negated(self, values: Any) -> Any:
        return self._net.add_unary(values, trt.UnaryOperation.NEG).get_output(0)

    def relu(self, values: Any) -> Any:
        return self._net.add_activation(values, trt.ActivationType.RELU).get_output(0)

    def reshaped(self, values: Any, shape: Sequence[int]) -> Any:
        layer = self._net.add_shuffle(values)
        layer.reshape_dims = shape
        return layer.get_output(0)

    def _constant(self, values: torch.Tensor, dtype: Any, shape: Sequence[int]) -> Any:
        # TensorRT reads the memory when it builds.
        self._kept.append(values)
        weights = trt.Weights(dtype, values.data_ptr(), math.prod(shape))
        return self._net.add_constant(trt.Dims(list(shape)), weights).get_output(0)
