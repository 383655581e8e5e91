"""Settles ties in a model's ``topk`` as the simulator does. Torch and TensorRT leave their order open."""

from __future__ import annotations

import torch
from torch import Tensor


def stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """Take the lower index first.

    A router's 16-bit scores often tie, and a different expert is not an error.
    """
    ranked = input.sort(dim=dim, descending=largest, stable=True)
    values, indices = (part.narrow(dim, 0, k).contiguous() if input.dim() else part for part in ranked)
    return torch.return_types.topk((values, indices))
