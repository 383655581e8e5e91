"""Quantizes the input of a layer that has a packed weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_quant.formats import arithmetic
from trt_quant.formats.element import FP8
from trt_quant.formats.exact_buffers import ExactBuffers
from trt_quant.formats.format import PER_ROW, WHOLE, Format
from trt_quant.formats.ops import FAKE_QUANTIZE
from trt_quant.formats.smoothing import relative_path


@dataclass(frozen=True)
class RuntimeScale:
    """How a library computes a dynamic quantizer's scale.

    Attributes:
        divisor: Of the largest magnitude, for symmetric formats. The default is the largest code.
        smallest: A lower bound for the scale.
        amax_bounds: Bounds for the largest magnitude.
        in_input_type: Whether the scale is computed in the activation's own type, not in FP32.
        multiplies_in_input_type: Whether the activation is multiplied by the scale's reciprocal in that type
            too. In 16 bits this picks other codes than a division in FP32 does.
    """

    divisor: float | None = None
    smallest: float = 0.0
    amax_bounds: tuple[float | None, float | None] = (None, None)
    in_input_type: bool = False
    multiplies_in_input_type: bool = False

    def choose(self, values: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
        """Return the scale and zero point for these values, in shapes that broadcast against them."""
        axes = [axis for axis, extent in enumerate(format.block_of_rank(values.dim())) if extent == WHOLE]
        if not self.in_input_type:
            values = values.float()
        if format.asymmetric:
            low = values.amin(axes, keepdim=True).clamp(max=0)
            high = values.amax(axes, keepdim=True).clamp(min=0)
            scale = ((high - low) / float(format.high - format.low)).clamp(min=self.smallest)
            zero_point = format.low - (low / torch.where(scale == 0, 1.0, scale)).round()
            return scale.float(), zero_point.clamp(format.low, format.high).float()
        amax = values.abs().amax(axes, keepdim=True)
        if self.amax_bounds != (None, None):
            amax = amax.clamp(*self.amax_bounds)
        scale = amax / float(self.divisor or format.high)
        return (scale.clamp(min=self.smallest) if self.smallest else scale).float(), None


class InputQuantizer(ExactBuffers):
    """Reorders the input's channels, multiplies by `pre_scale`, and rounds to `format`; each is optional.

    A static format takes `scale`, and `zero_point` if it is asymmetric. A run-time format follows `rule`.
    For NVFP4 `scale` is the global scale; without it there is none, unless `rule` asks for a run-time one.

    Attributes:
        restores_scale: Whether it divides by `pre_scale` again, while its layer's ``weight`` is the packed
            one times `pre_scale`. Both then mean what they do in the float model. An engine has neither step.
        fold: The module whose output channels could take `pre_scale`, and then all the layers that read those
            channels. The paths start at this quantizer's layer, as in ``../../norm``.
    """

    scale: Tensor | None
    zero_point: Tensor | None
    pre_scale: Tensor | None
    order: Tensor | None
    # Defaults for pickles of earlier releases.
    restores_scale = False
    fold: tuple[str, ...] = ()

    def __init__(
        self,
        format: Format | None = None,
        *,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
        rule: RuntimeScale | None = None,
        pre_scale: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.format = format.replace(runtime=True) if format and format.is_microscaled else format
        self.rule = rule
        self.register_buffer("scale", _squeezed(scale))
        self.register_buffer("zero_point", _squeezed(zero_point))
        self.register_buffer("pre_scale", None if pre_scale is None else pre_scale.detach())
        self.register_buffer("order", order)

    def forward(self, values: Tensor) -> Tensor:
        if self.order is not None:
            values = values.index_select(-1, self.order)
        if self.pre_scale is None:
            return self._rounded(values)
        pre_scale = self.pre_scale.to(values.dtype)
        rounded = self._rounded(values * pre_scale)
        return rounded / pre_scale if self.restores_scale else rounded

    def with_smoothing(
        self, scales: Tensor | None, layer: str = "", fold: Sequence[str] = ()
    ) -> InputQuantizer:
        """Return a quantizer like this one, for a layer whose weight was divided by the scales, if any.

        The paths `layer` and `fold` start at the model.
        """
        own = InputQuantizer(
            self.format, scale=self.scale, zero_point=self.zero_point, rule=self.rule, pre_scale=scales
        )
        own.restores_scale, own.fold = scales is not None, tuple(relative_path(path, layer) for path in fold)
        return own

    def _rounded(self, values: Tensor) -> Tensor:
        format = self.format
        if format is None:
            return values
        if format.is_microscaled:
            return FAKE_QUANTIZE(values, self._global_scale(values, format), None, format.encode())
        if not format.runtime:
            return FAKE_QUANTIZE(values, self.scale, self.zero_point, format.encode())
        rule = self.rule or RuntimeScale()
        if rule.multiplies_in_input_type and values.dtype != torch.float32:
            scale, zero_point = rule.choose(values, format)
            on_grid = (values * (1 / scale.to(values.dtype))).round().float() * scale
            return FAKE_QUANTIZE(on_grid, scale, zero_point, format.encode(), values.dtype)
        if not format.is_blocked:
            return FAKE_QUANTIZE(values, *rule.choose(values, format), format.encode())
        blocks = arithmetic.split_last_dimension(values, format.block[-1])
        rounded = FAKE_QUANTIZE(blocks, *rule.choose(blocks, format.replace(block=PER_ROW)), format.encode())
        return arithmetic.join_last_dimension(rounded, values.shape[-1])

    def _global_scale(self, values: Tensor, format: Format) -> Tensor | None:
        if self.scale is not None or self.rule is None:
            return self.scale
        return values.abs().amax(list(range(values.dim()))).float() / float(format.high * FP8.high)

    def extra_repr(self) -> str:
        return self.format.describe(activation=True) if self.format else ""


def _squeezed(parameter: Tensor | None) -> Tensor | None:
    """Return the parameter in FP32, and as a scalar if it has one element, so that it fits any rank."""
    if parameter is None:
        return None
    parameter = parameter.detach().float()
    return parameter.reshape(()) if parameter.numel() == 1 else parameter
