"""The modules that ``prepare_pt2e`` and ``prepare_qat_pt2e`` put on each quantized operand.

torchao's own can't serve: they clamp and round as integers, also for FP8.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from trt_quant.errors import TrtQuantError
from trt_quant.formats import Format, arithmetic
from trt_quant.formats.element import ELEMENTS
from trt_quant.quantization import statistics
from trt_quant.quantization.pt2e import converting
from trt_quant.quantization.pt2e.config import Settings

_TRAINING_MOMENTUM = 0.05


class _Observer(ObserverBase):
    def __init__(self, settings: Settings, where: str, dtype: torch.dtype, **spec: Any) -> None:
        super().__init__(dtype=dtype)
        self.settings, self.where = settings, where
        self.quant_min, self.quant_max, self.qscheme = spec["quant_min"], spec["quant_max"], spec["qscheme"]
        self.format = Format(ELEMENTS[settings.format], code_range=(self.quant_min, self.quant_max))

    def scale_for(self, limit: Tensor) -> Tensor:
        """Return the scale for a limit. A channel of zeros gets the smallest other one: 0 is invalid."""
        scale = limit.float() / self.quant_max
        is_zero = scale < torch.finfo(torch.float32).tiny
        return torch.where(is_zero, torch.where(is_zero, 1.0, scale).min(), scale)

    def extra_repr(self) -> str:
        return f"{self.settings.format}, for {self.where}"


class ActivationObserver(_Observer):
    """Records an activation's amax (negative until it sees data) and, if needed, its histogram."""

    def __init__(self, settings: Settings, where: str, **spec: Any) -> None:
        super().__init__(settings, where, **spec)
        bins = 0 if settings.calibration == "minmax" else statistics.BINS
        self.register_buffer("amax", torch.tensor(-1.0))
        self.register_buffer("counts", torch.zeros(bins, dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        if values.numel():
            self.amax.clamp_(min=self._amax_of(values))
            if len(self.counts):
                self.counts += statistics.histogram(values)
        return values

    def follow(self, values: Tensor) -> None:
        """Update the limit during training, as a moving average of each batch's own limit."""
        if values.numel():
            counts = statistics.histogram(values) if len(self.counts) else self.counts
            limit = self._limit(self._amax_of(values), counts).to(self.amax.dtype)
            self.amax.copy_(limit if self.amax < 0 else self.amax.lerp(limit, _TRAINING_MOMENTUM))

    def scale(self, values: Tensor | None = None) -> Tensor:
        if self.amax < 0:
            raise TrtQuantError(
                "its input has not been calibrated",
                where=self.where,
                remedy="First run the prepared model on real inputs, with its observers enabled.",
            )
        return self.scale_for(self._limit(self.amax.float(), self.counts))

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        scale = self.scale().reshape(1)
        return scale, torch.zeros_like(scale, dtype=torch.int64)

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        converting.fold_batch_norms(model)
        converting.replace_with_pair(model, node, self.scale(), self.format, axis=None)

    def _amax_of(self, values: Tensor) -> Tensor:
        amax = values.detach().abs().max().float()
        if not amax.isfinite():
            raise TrtQuantError(
                "its input holds NaN or infinity",
                where=self.where,
                remedy="Calibrate and train on finite data.",
            )
        return amax

    def _limit(self, amax: Tensor, counts: Tensor) -> Tensor:
        if not counts.any():
            return amax
        if self.settings.calibration == "percentile":
            return statistics.percentile_limit(counts, self.settings.percentile).minimum(amax)
        return statistics.least_error_limit(counts, amax, self.format)


class PerChannelWeightObserver(_Observer):
    """Computes a weight's scales from the weight itself, and stores nothing.

    torchao recognises a per-channel observer by the name of its class.
    """

    def __init__(self, settings: Settings, where: str, ch_axis: int, **spec: Any) -> None:
        super().__init__(settings, where, **spec)
        self.ch_axis = ch_axis

    def forward(self, weight: Tensor) -> Tensor:
        return weight

    def follow(self, weight: Tensor) -> None:
        pass

    def scale(self, weight: Tensor) -> Tensor:
        others = [axis for axis in range(weight.dim()) if axis != self.ch_axis]
        return self.scale_for(weight.detach().abs().amax(others, keepdim=True))

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise TrtQuantError(
            "a weight's scales are chosen by convert_pt2e()",
            where=self.where,
            remedy="Read them in its graph.",
        )

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        converting.fold_batch_norms(model)
        scale = self.scale(converting.evaluate(model, node.args[0]))
        if not scale.isfinite().all():
            raise TrtQuantError(
                "its weight holds NaN or infinity", where=self.where, remedy="Load sound weights."
            )
        converting.replace_with_pair(model, node, scale, self.format, self.ch_axis)


class FakeQuantizer(FakeQuantizeBase):
    """Rounds as the engine will. Gradients pass straight through, except where a value was clipped."""

    observer: type[ActivationObserver | PerChannelWeightObserver] = ActivationObserver

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.activation_post_process = self.observer(**arguments)
        self.dtype = self.activation_post_process.dtype

    def forward(self, values: Tensor) -> Tensor:
        observer = self.activation_post_process
        if self.observer_enabled[0]:
            observer.follow(values)
        if not self.fake_quant_enabled[0]:
            return values
        plain, scale = values.detach(), observer.scale(values)
        rounded = arithmetic.fake_quantize(plain, scale, None, observer.format)
        kept = plain.abs() <= scale * (observer.quant_max + 0.5)
        return rounded + torch.where(kept, values - plain, 0.0)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.activation_post_process.calculate_qparams()

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        self.activation_post_process.convert(model, node)


class PerChannelFakeQuantizer(FakeQuantizer):
    observer = PerChannelWeightObserver
