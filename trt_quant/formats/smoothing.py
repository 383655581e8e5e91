"""Remembers the AWQ or SmoothQuant scales that were folded into a module's parameters."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from trt_quant.common.gpu import device_of
from trt_quant.formats.exact_buffers import ExactBuffers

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
