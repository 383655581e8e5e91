"""AWQ's and SmoothQuant's scales: their range, where they fold, and those that earlier releases folded."""

from __future__ import annotations

import posixpath

import torch
from torch import Tensor, nn

from trt_quant.common.gpu import device_of
from trt_quant.formats.exact_buffers import ExactBuffers

LARGEST_SCALE = 64.0
"""Smoothing scales lie between this and its reciprocal, so that their products fit FP16."""

_LEGACY_ATTRIBUTE = "_trt_quant_channel_factors"


class SmoothingScales(ExactBuffers):
    """The module's input channels were divided by `inputs`, and its output channels multiplied by `outputs`.

    The forward pass never reads them. LoRA adapters and `verify` do, since they start from the float model.
    """

    inputs: Tensor | None
    outputs: Tensor | None

    def __init__(self, inputs: Tensor | None, outputs: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("outputs", outputs, persistent=False)


def attach_smoothing_scales(module: nn.Module, inputs: Tensor | None, outputs: Tensor | None) -> None:
    module.add_module("smoothing_scales", SmoothingScales(inputs, outputs).to(device_of(module)).eval())


def smoothing_scales_of(module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    """Return the scales of the module's input and output channels."""
    if isinstance(scales := module._modules.get("smoothing_scales"), SmoothingScales):
        return scales.inputs, scales.outputs
    # Pickles of earlier releases hold them as arrays.
    inputs, outputs = (
        None if array is None else torch.from_numpy(array)
        for array in vars(module).get(_LEGACY_ATTRIBUTE, (None, None))
    )
    return inputs, outputs


def relative_path(module: str, layer: str) -> str:
    """Return a module's path from a layer, which holds in any part of the model that has both."""
    return posixpath.relpath(*(f"/{path.replace('.', '/')}" for path in (module, layer)))


def absolute_path(relative: str, layer: str) -> str:
    """Undo `relative_path`. The result starts with a dot if it leaves the model."""
    return posixpath.normpath(f"{layer.replace('.', '/')}/{relative}").replace("/", ".")


def scaled(parameter: Tensor, scales: Tensor, axis: int = 0) -> Tensor:
    """Multiply along an axis in FP32, and return the result in the parameter's own type."""
    scales = scales.to(parameter.device, torch.float32).reshape(-1, *[1] * (parameter.dim() - 1 - axis))
    return (parameter.detach().float() * scales).to(parameter.dtype)
