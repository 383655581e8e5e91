"""A network's tensor with Python's operators, so that converters read like the arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_quant.upstream import trt
from trt_quant.upstream.recording import add_constant

TRT_TYPES = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.int8: trt.DataType.INT8,
    torch.int32: trt.DataType.INT32,
    torch.int64: trt.DataType.INT64,
    torch.bool: trt.DataType.BOOL,
}
_TORCH_TYPES = {theirs: ours for ours, theirs in TRT_TYPES.items()}
_OPERATION = trt.ElementWiseOperation


class Value:
    """From a ``trt.ITensor``, a tensor or an array. Operands broadcast as in torch."""

    def __init__(self, ctx: Any, tensor: Any) -> None:
        self.ctx = ctx
        if isinstance(tensor, np.ndarray | np.generic):
            tensor = torch.tensor(tensor)
        if isinstance(tensor, Tensor):
            tensor = tensor.detach().cpu().contiguous()
            name = f"constant {ctx.net.num_layers}"
            tensor = add_constant(ctx, tensor, tensor.shape, TRT_TYPES[tensor.dtype], name)
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return _TORCH_TYPES[self.tensor.dtype]

    def of(self, layer: Any) -> Value:
        return Value(self.ctx, layer.get_output(0))

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.of(self.ctx.net.add_cast(self.tensor, TRT_TYPES[dtype]))

    def reshape(self, shape: tuple[int, ...]) -> Value:
        layer = self.ctx.net.add_shuffle(self.tensor)
        layer.reshape_dims = trt.Dims(list(shape))
        return self.of(layer)

    def with_rank(self, rank: int) -> Value:
        if len(self.shape) == rank:
            return self
        if len(self.shape) > rank:
            # Some stock converters give a scalar the shape [1].
            return self.reshape(self.shape[len(self.shape) - rank :])
        if -1 not in self.shape:
            return self.reshape((1,) * (rank - len(self.shape)) + self.shape)
        axes = Value(self.ctx, torch.arange(rank - len(self.shape)))
        return self.of(self.ctx.net.add_unsqueeze(self.tensor, axes.tensor))

    def round(self) -> Value:
        return self.of(self.ctx.net.add_unary(self.tensor, trt.UnaryOperation.ROUND))

    def abs(self) -> Value:
        return self.of(self.ctx.net.add_unary(self.tensor, trt.UnaryOperation.ABS))

    def at_least(self, other: Any) -> Value:
        return self._combine(_OPERATION.MAX, other)

    def at_most(self, other: Any) -> Value:
        return self._combine(_OPERATION.MIN, other)

    def where(self, condition: Value, other: Any) -> Value:
        return self.of(self.ctx.net.add_select(*self._aligned(condition, self, other)))

    def __add__(self, other: Any) -> Value:
        return self._combine(_OPERATION.SUM, other)

    def __sub__(self, other: Any) -> Value:
        return self._combine(_OPERATION.SUB, other)

    def __mul__(self, other: Any) -> Value:
        return self._combine(_OPERATION.PROD, other)

    def __truediv__(self, other: Any) -> Value:
        return self._combine(_OPERATION.DIV, other)

    def __gt__(self, other: Any) -> Value:
        return self._combine(_OPERATION.GREATER, other)

    def _combine(self, operation: Any, other: Any) -> Value:
        return self.of(self.ctx.net.add_elementwise(*self._aligned(self, other), operation))

    def _aligned(self, *operands: Any) -> list[Any]:
        """Numbers and torch tensors take this value's type."""
        rank = max(len(getattr(operand, "shape", ())) for operand in operands)
        return [
            operand.with_rank(rank).tensor
            if isinstance(operand, Value)
            else Value.operand(self.ctx, operand, self.dtype, rank).tensor
            for operand in operands
        ]

    @staticmethod
    def operand(ctx: Any, operand: Any, dtype: torch.dtype, rank: int) -> Value:
        """A ``trt.ITensor`` or any constant, in this type and rank."""
        if isinstance(operand, trt.ITensor):
            return Value(ctx, operand).to(dtype).with_rank(rank)
        constant = torch.as_tensor(operand, dtype=dtype)
        return Value(ctx, constant.reshape((1,) * (rank - constant.dim()) + constant.shape))
