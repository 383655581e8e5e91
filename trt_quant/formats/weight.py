"""A quantized weight, packed as TensorRT stores it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from trt_quant.errors import TrtQuantError
from trt_quant.formats import arithmetic
from trt_quant.formats.element import FP8
from trt_quant.formats.exact_buffers import ExactBuffers
from trt_quant.formats.foreign_saving import refuse_foreign_saving
from trt_quant.formats.format import Format
from trt_quant.formats.ops import DEQUANTIZE

_MICROSCALE_DTYPES = {"fp8": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


class PackedWeight(ExactBuffers):
    """A quantized weight. Calling it returns ``codes * (scale * global_scale) + offset`` in `dtype`.

    Attributes:
        payload: The codes as flat bytes; see `Element.pack`.
        scale: One for each block, with the weight's rank. May be zero or negative.
        global_scale: An FP32 scalar, for NVFP4.
        offset: FP32, in the shape of `scale`, for asymmetric formats.
        source_checksums: If `quantize` made it, checksums of the float weight, by which `verify` knows that.
        placeholder: An empty parameter in `dtype`, if `add_placeholders` gave it one. It is never saved.
    """

    payload: Tensor
    scale: Tensor
    global_scale: Tensor | None
    offset: Tensor | None
    source_checksums: list[int] | None = None

    def __init__(
        self,
        payload: Tensor,
        scale: Tensor,
        global_scale: Tensor | None,
        offset: Tensor | None,
        shape: Sequence[int],
        format: Format,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.dtype = dtype
        if offset is not None and not offset.any():
            offset = None
        self.format = format.replace(asymmetric=offset is not None, code_range=None, runtime=False)
        scale_shape = format.scale_shape(shape)
        if payload.numel() != format.element.payload_bytes(math.prod(shape)):
            raise TrtQuantError(
                f"{payload.numel()} bytes are no {format.family} weight of shape {list(shape)}"
            )
        if any(part is not None and part.numel() != math.prod(scale_shape) for part in (scale, offset)):
            raise TrtQuantError(
                f"a weight of shape {list(shape)} in {format.describe()} needs scales of shape "
                f"{list(scale_shape)}, not {list(scale.shape)}"
            )
        if format.scale_type == "e8m0" and scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        scale = scale.detach().to(_MICROSCALE_DTYPES.get(format.scale_type, scale.dtype))
        self.register_buffer("payload", payload.detach().reshape(-1).view(torch.uint8))
        self.register_buffer("scale", scale.reshape(scale_shape))
        self.register_buffer("global_scale", _as_float(global_scale, ()))
        self.register_buffer("offset", _as_float(offset, scale_shape))

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        format: Format,
        dtype: torch.dtype,
        *,
        zero_point: Tensor | None = None,
        offset: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> PackedWeight:
        """Pack unpacked codes, which stand for ``(codes - zero_point) * scale + offset``.

        Unsigned codes are taken if `format.code_range` says so.
        """
        shift = format.high - format.element.high if format.high > format.element.high else 0
        if shift:
            codes = codes.to(torch.int16) - shift
        if shift or zero_point is not None:
            centre = torch.zeros(()) if zero_point is None else zero_point.float()
            centre = centre.reshape(scale.shape if centre.numel() > 1 else ())
            from_zero_point = (shift - centre) * scale.float()
            offset = from_zero_point if offset is None else from_zero_point + offset.reshape(scale.shape)
        return cls(format.element.pack(codes), scale, global_scale, offset, codes.shape, format, dtype)

    @classmethod
    def quantize(cls, weight: Tensor, format: Format, global_scale: Tensor | None = None) -> PackedWeight:
        """Round a float weight to a symmetric format, with scales from each block's largest magnitude."""
        weight = weight.detach()
        amax = arithmetic.block_amax(weight, format)
        scale = (
            arithmetic.microscales(amax, global_scale, format)
            if format.is_microscaled
            else amax / format.high
        )
        step = scale if global_scale is None else scale * global_scale
        codes = arithmetic.to_codes(weight, arithmetic.spread(step, format, weight.shape), None, format)
        return cls.from_codes(codes, scale, format, weight.dtype, global_scale=global_scale)

    def add_placeholder(self) -> None:
        empty = torch.empty(0, dtype=self.dtype, device=self.payload.device)
        self.placeholder = nn.Parameter(empty, requires_grad=False)

    def codes(self) -> Tensor:
        return self.format.element.unpack(self.payload, self.shape)

    def holds_nan(self) -> bool:
        """Whether a code is NaN. Only FP8 has one: all bits set, with either sign."""
        return self.format.element == FP8 and bool(((self.payload | 0x80) == 0xFF).any())

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def operands(self) -> tuple[Any, ...]:
        """Return the arguments for ``trt_quant::dequantize``."""
        tensors = self.payload, self.scale, self.global_scale, self.offset
        return (*tensors, list(self.shape), self.format.encode(), self.dtype)

    def forward(self) -> Tensor:
        return DEQUANTIZE(*self.operands())

    def times_inputs(self, scales: Tensor) -> Tensor:
        """Return the values, with each input channel multiplied by its scale."""
        return DEQUANTIZE(*self.operands()) * scales.to(self.dtype)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.format.describe()}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        super()._apply(fn)
        if self._parameters:
            self.add_placeholder()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        refuse_foreign_saving(prefix.rstrip("."))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}placeholder", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {prefix + name: parameter for name, parameter in self._parameters.items()}
        super()._load_from_state_dict({**state_dict, **own}, prefix, *args, **kwargs)


def _as_float(tensor: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if tensor is None else tensor.detach().float().reshape(tuple(shape))
