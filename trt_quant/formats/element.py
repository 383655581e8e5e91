"""The four types that TensorRT stores quantized values in: their grids and their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN_BIT = 8


@dataclass(frozen=True)
class Element:
    """A storage type. A *code* is one of the numbers that it holds, such as -8 or 1.5."""

    name: str
    bits: int
    low: int
    high: int

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    def round(self, values: Tensor) -> Tensor:
        """Round to the nearest codes, ties to even. Float types saturate; the caller clamps integers."""
        if self.is_integer:
            return values.round()
        values = values.clamp(self.low, self.high)
        if self == FP8:
            return values.to(torch.float8_e4m3fn).to(values.dtype)
        # A half below 2, one below 4, and then two. Far faster than ``where``.
        step = values.detach().float().abs().mul_(0.5).floor_().clamp_(0.5, 2)
        return (values / step).round() * step

    def pack(self, codes: Tensor) -> Tensor:
        """Pack codes into flat bytes as TensorRT does: the first of two 4-bit codes is the low nibble."""
        codes = codes.reshape(-1)
        if self.bits == 8:
            return codes.to(torch.int8 if self.is_integer else torch.float8_e4m3fn).view(torch.uint8)
        if self.is_integer:
            nibbles = codes.to(torch.int8).view(torch.uint8) & 0xF
        else:
            codes = codes.float()
            # A magnitude's place in the grid, which has three slopes. Far faster than a search.
            size = codes.abs().nan_to_num_(0.0)
            nibbles = (2 * size).minimum(size + 2).minimum(size / 2 + 4).ceil_().to(torch.uint8)
            nibbles |= codes.signbit().to(torch.uint8) * _E2M1_SIGN_BIT
        if len(nibbles) % 2:
            nibbles = torch.cat([nibbles, nibbles.new_zeros(1)])
        return nibbles[0::2] | (nibbles[1::2] << 4)

    def unpack(self, payload: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `pack`. The codes are int8 for integer types, and float32 for the others."""
        if self == INT8:
            return payload.view(torch.int8).reshape(tuple(shape))
        payload = payload.view(torch.uint8).reshape(-1)
        if self.is_integer:
            # Each nibble goes to a byte of its own, whose sign is then extended.
            words = payload.to(torch.int16)
            codes = (
                words.bitwise_or_(words << 4).bitwise_and_(0x0F0F).view(torch.int8).bitwise_xor_(8).sub_(8)
            )
        else:
            # Looking each byte up is several times faster than converting it.
            codes = self._by_byte(payload.device).index_select(0, payload.int()).view(torch.float32)
        return codes[: math.prod(shape)].reshape(tuple(shape))

    def _by_byte(self, device: torch.device) -> Tensor:
        """Return each byte's FP32 codes, as one word."""
        byte = torch.arange(256, device=device)
        if self == FP8:
            return byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=device)
        codes = torch.cat([magnitudes, -magnitudes])
        return torch.stack([codes[byte & 0xF], codes[byte >> 4]], dim=1).view(torch.int64).flatten()

    def payload_bytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8


INT8 = Element("int8", 8, -128, 127)
INT4 = Element("int4", 4, -8, 7)
FP8 = Element("fp8", 8, -448, 448)  # E4M3
FP4 = Element("fp4", 4, -6, 6)  # E2M1

ELEMENTS = {element.name: element for element in (INT8, INT4, FP8, FP4)}
