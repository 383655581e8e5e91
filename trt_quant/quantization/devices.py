"""Chooses where `quantize` computes, and moves its copies of the model there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trt_quant.common.gpu import CPU, device_of
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError

_SHARE_OF_GPU_MEMORY = 0.5


def compute_device(model: nn.Module, wanted: Any = None) -> torch.device:
    """Return the wanted device, or else the model's own GPU, or else the current one, or else the CPU."""
    if wanted is not None:
        try:
            # A tensor's device has an index, and reading one back rules out the meta device.
            probe = torch.zeros(1, device=wanted)
            probe.tolist()
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            cause = f"torch can't compute on {wanted!r:.40} ({first_line(error)})"
            raise TrtQuantError(cause, where="device", remedy='Pass "cpu", or leave it out.') from None
        return probe.device
    own = device_of(model) or CPU
    is_idle = own.type == "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_idle else own


def on_gpu_if_it_fits(copy: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Move a copy of the model to the `compute_device`, if that leaves room to work."""
    device = device or compute_device(copy)
    if device == device_of(copy):
        return copy
    size = sum(tensor.nbytes for tensor in itertools.chain(copy.parameters(), copy.buffers()))
    fits = device.type != "cuda" or size < _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
    return copy.to(device) if fits else copy


@contextlib.contextmanager
def moved(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Move the block to the device for a while. Its original tensors are restored, not copied back."""
    own = [(tensor, tensor.data) for tensor in itertools.chain(block.parameters(), block.buffers())]
    try:
        for tensor, data in own:
            tensor.data = data.to(device)
        yield
    finally:
        for tensor, data in own:
            tensor.data = data
