"""The 16-bit float types, and a tensor's raw bytes."""

from __future__ import annotations

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the values as flat row-major bytes on the CPU, sharing the tensor's memory where possible."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
