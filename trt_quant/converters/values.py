"""Wraps a network's tensor in Python's operators, so that a converter reads like its arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_quant.targets.quirks import Quirk, quirks_of
from trt_quant.upstream import IS_RTX, trt
from trt_quant.upstream.recording import add_constant
from trt_quant.upstream.toolchain import installed_version

TRT_TYPES = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.int8: trt.DataType.INT8,
    torch.int32: trt.DataType.INT32,
    torch.int64: trt.DataType.INT64,
    torch.bool: trt.DataType.BOOL,
}
_TORCH_TYPES = {theirs: ours for ours, theirs in TRT_TYPES.items()} | {trt.DataType.UINT8: torch.uint8}


def has_quirk(ctx: Any, quirk: Quirk) -> bool:
    """Whether the builder has the quirk. A context of stock Torch-TensorRT does not say, so look it up."""
    if not hasattr(ctx, "quirks"):
        ctx.quirks = quirks_of(IS_RTX, installed_version())
    return quirk in ctx.quirks


class Value:
    """A ``trt.ITensor``, or a tensor or array that becomes a constant layer.

    Each method adds layers to the network. Operands broadcast as in torch, but types are never promoted.
    """

    def __init__(self, ctx: Any, tensor: Any) -> None:
        self.ctx = ctx
        if isinstance(tensor, np.ndarray | np.generic):
            tensor = torch.tensor(tensor)
        if isinstance(tensor, Tensor) and tensor.dtype == torch.int8 and has_quirk(ctx, Quirk.INT8_CONSTANT):
            tensor = Value(ctx, tensor.int()).to(torch.int8).tensor
        if isinstance(tensor, Tensor):
            tensor = tensor.detach().cpu().contiguous()
            name = f"constant {ctx.net.num_layers}"
            tensor = add_constant(ctx, tensor, tensor.shape, TRT_TYPES[tensor.dtype], name)
        self.tensor: Any = tensor

    @staticmethod
    def operand(ctx: Any, operand: Any, dtype: torch.dtype, rank: int) -> Value:
        """Return a value, ``trt.ITensor``, tensor or number as a value of this type and rank."""
        if isinstance(operand, trt.ITensor):
            operand = Value(ctx, operand)
        if isinstance(operand, Value):
            return operand.to(dtype).with_rank(rank)
        # By way of 64 bits, so that a number too large for the type overflows as it does in torch.
        constant = torch.as_tensor(operand, dtype=torch.float64 if isinstance(operand, float) else None)
        return Value(ctx, constant.to(dtype).reshape((1,) * (rank - constant.dim()) + constant.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes that TensorRT states, with -1 for each that varies."""
        return tuple(self.tensor.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return _TORCH_TYPES[self.tensor.dtype]

    def of(self, layer: Any) -> Value:
        """Return the first output of a layer of the same network."""
        if layer is None:
            raise ValueError("TensorRT refuses the layer.")
        return Value(self.ctx, layer.get_output(0))

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.of(self.ctx.net.add_cast(self.tensor, TRT_TYPES[dtype]))

    def reshape(self, shape: tuple[int, ...]) -> Value:
        """Reshape to fixed sizes, of which one may be -1. `layout.reshape` also takes dynamic sizes."""
        layer = self.ctx.net.add_shuffle(self.tensor)
        layer.reshape_dims = trt.Dims(list(shape))
        return self.of(layer)

    def with_rank(self, rank: int) -> Value:
        """Add or remove leading axes of length 1."""
        shape = self.shape
        if len(shape) == rank:
            return self
        if -1 not in shape:
            return self.reshape(((1,) * rank + shape)[len(shape) :])
        axes = Value(self.ctx, torch.arange(abs(rank - len(shape))))
        add_layer = self.ctx.net.add_unsqueeze if rank > len(shape) else self.ctx.net.add_squeeze
        return self.of(add_layer(self.tensor, axes.tensor))

    def unary(self, operation: str) -> Value:
        """Apply the ``trt.UnaryOperation`` of this name."""
        return self.of(self.ctx.net.add_unary(self.tensor, getattr(trt.UnaryOperation, operation)))

    def binary(self, operation: str, other: Any, *, swap: bool = False) -> Value:
        """Apply the ``trt.ElementWiseOperation`` of this name. With `swap`, `other` is the left operand."""
        operands = self._aligned(other, self) if swap else self._aligned(self, other)
        return self.of(self.ctx.net.add_elementwise(*operands, getattr(trt.ElementWiseOperation, operation)))

    def round(self) -> Value:
        return self.unary("ROUND")

    def abs(self) -> Value:
        return self.unary("ABS")

    def at_least(self, other: Any) -> Value:
        return self.binary("MAX", other)

    def at_most(self, other: Any) -> Value:
        return self.binary("MIN", other)

    def equals(self, other: Any) -> Value:
        return self.binary("EQUAL", other)

    def where(self, condition: Value, other: Any) -> Value:
        """Return this value where the condition holds, and `other` elsewhere."""
        return self.of(self.ctx.net.add_select(*self._aligned(condition, self, other)))

    def __add__(self, other: Any) -> Value:
        return self.binary("SUM", other)

    def __radd__(self, other: Any) -> Value:
        return self.binary("SUM", other, swap=True)

    def __sub__(self, other: Any) -> Value:
        return self.binary("SUB", other)

    def __rsub__(self, other: Any) -> Value:
        return self.binary("SUB", other, swap=True)

    def __mul__(self, other: Any) -> Value:
        return self.binary("PROD", other)

    def __rmul__(self, other: Any) -> Value:
        return self.binary("PROD", other, swap=True)

    def __truediv__(self, other: Any) -> Value:
        """For integers, the quotient is truncated."""
        return self.binary("DIV", other)

    def __floordiv__(self, other: Any) -> Value:
        return self.binary("FLOOR_DIV", other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self.binary("FLOOR_DIV", other, swap=True)

    def __gt__(self, other: Any) -> Value:
        return self.binary("GREATER", other)

    def __lt__(self, other: Any) -> Value:
        return self.binary("LESS", other)

    def __and__(self, other: Any) -> Value:
        return self.binary("AND", other)

    def __or__(self, other: Any) -> Value:
        return self.binary("OR", other)

    def __xor__(self, other: Any) -> Value:
        return self.binary("XOR", other)

    def __invert__(self) -> Value:
        return self.unary("NOT")

    def _aligned(self, *operands: Any) -> list[Any]:
        """Bring the operands to one rank. Numbers and torch tensors take this value's type."""
        rank = max(len(getattr(operand, "shape", ())) for operand in operands)
        return [
            operand.with_rank(rank).tensor
            if isinstance(operand, Value)
            else Value.operand(self.ctx, operand, self.dtype, rank).tensor
            for operand in operands
        ]
