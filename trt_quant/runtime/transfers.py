"""The operator that moves a value to the CPU and back, around a call that PyTorch can run only there."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("trt_quant::transfer", mutates_args=())
def _transfer(values: Tensor, device: torch.device | None) -> Tensor:
    return values.to(device or "cpu", copy=True)


@_transfer.register_fake
def _(values: Tensor, device: torch.device | None) -> Tensor:
    return torch.empty_like(values, device=device or "cpu")


TRANSFER = torch.ops.trt_quant.transfer.default
"""Copies to the CPU if `device` is None. Any other device means the one that the program runs on."""
