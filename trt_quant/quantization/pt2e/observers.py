"""The observers and fake quantizers of PT2E, and the graph edits that they make in ``convert_pt2e``.

torchao's observers won't do: they clamp and round as integers, also for FP8.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchao.quantization import quant_primitives  # noqa: F401  (registers the FP8 operators)
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from trt_quant.errors import TrtQuantError
from trt_quant.formats import FP8, Format, arithmetic
from trt_quant.formats.element import ELEMENTS
from trt_quant.ir.graph import fake_of, named_arguments
from trt_quant.ir.operators import CONVOLUTIONS, aten, operator_of
from trt_quant.quantization import statistics
from trt_quant.quantization.pt2e.config import Settings
from trt_quant.quantization.pt2e.placement import is_transposed

_TRAINING_MOMENTUM = 0.05

_FOLDED = "trt_quant_folded_batch_norms"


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
        fold_batch_norms(model)
        replace_with_pair(model, node, self.scale(), self.format, axis=None)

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
        fold_batch_norms(model)
        scale = self.scale(evaluate(model, node.args[0]))
        if not scale.isfinite().all():
            raise TrtQuantError(
                "its weight holds NaN or infinity", where=self.where, remedy="Load sound weights."
            )
        replace_with_pair(model, node, scale, self.format, self.ch_axis)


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


def replace_with_pair(
    model: fx.GraphModule, node: fx.Node, scale: Tensor, format: Format, axis: int | None
) -> None:
    """Replace an observer's call with a quantize and a dequantize."""
    graph, values, reader = model.graph, node.args[0], next(iter(node.users))
    dtype = fake_of(reader).dtype if isinstance(fake_of(reader), Tensor) else fake_of(values).dtype
    decomposed: Any = torch.ops.quantized_decomposed
    torchao: Any = torch.ops.torchao
    with graph.inserting_before(node):
        if format.element == FP8:
            # Not quantized_decomposed, which rounds to an integer on the way: 0.3 would become 0, not 0.3125.
            stored = _add_buffer(model, "scale", scale)
            quantize = torchao.quantize_affine_float8_non_decomposed.default
            dequantize = torchao.dequantize_affine_float8_non_decomposed.default
            codes = graph.call_function(quantize, (values, stored, torch.float8_e4m3fn))
            rounded = graph.call_function(dequantize, (codes, stored, dtype))
        else:
            shared: tuple[Any, ...] = (format.low, format.high, torch.int8)
            if axis is None:
                quantize, dequantize = decomposed.quantize_per_tensor, decomposed.dequantize_per_tensor
                shared = (float(scale), 0, *shared)
            else:
                quantize, dequantize = decomposed.quantize_per_channel, decomposed.dequantize_per_channel
                zero_point = _add_buffer(
                    model, "zero_point", torch.zeros_like(scale.flatten(), dtype=torch.int64)
                )
                shared = (_add_buffer(model, "scale", scale.flatten()), zero_point, axis, *shared)
            codes = graph.call_function(quantize.default, (values, *shared))
            result_type = {} if dtype == torch.float32 else {"out_dtype": dtype}
            rounded = graph.call_function(dequantize.default, (codes, *shared), result_type)
    for added in (codes, rounded):
        added.meta["nn_module_stack"] = reader.meta.get("nn_module_stack") or {}
    node.replace_all_uses_with(rounded)
    graph.erase_node(node)


def evaluate(model: fx.GraphModule, argument: Any) -> Any:
    """Compute an argument that does not depend on the model's inputs."""

    def value_of(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(model)
        function: Any = model.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        return function(*evaluate(model, node.args), **evaluate(model, node.kwargs))

    with torch.no_grad():
        return map_arg(argument, value_of)


def fold_batch_norms(model: fx.GraphModule) -> None:
    """Fold each batch norm into the convolution before it, once for a model.

    With a scale for each output channel, folding changes the scales but not the codes.
    """
    if model.meta.get(_FOLDED):
        return
    model.meta[_FOLDED] = True
    for norm in model.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        convolution = norm.args[0]
        if operator_of(convolution) in CONVOLUTIONS and len(convolution.users) == 1:
            _fold(model, convolution, norm)
    # Nothing reads these counters now, and they would change on every call.
    for node in model.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        if str(node.args[0].target).endswith("num_batches_tracked") and not node.users:
            model.graph.erase_node(node)


def _fold(model: fx.GraphModule, convolution: fx.Node, norm: fx.Node) -> None:
    convolution.target = getattr(convolution.target, "default", convolution.target)
    layer, statistics = named_arguments(convolution), named_arguments(norm)
    observer = layer["weight"] if layer["weight"].op == "call_module" else None
    parts = [
        observer.args[0] if observer else layer["weight"],
        layer["bias"],
        *(statistics[name] for name in ("running_mean", "running_var", "eps", "weight", "bias")),
    ]
    transposed = is_transposed(convolution)
    is_stored = all(part.op == "get_attr" for part in parts if isinstance(part, fx.Node))
    is_shared = observer is not None and len(observer.users) > 1
    if (
        not is_stored
        or is_shared
        or statistics["running_mean"] is None
        or (transposed and layer["groups"] > 1)
    ):
        return
    weight, bias = fuse_conv_bn_weights(*evaluate(model, [*parts, transposed]))
    with model.graph.inserting_before(observer or convolution):
        layer["bias"], folded = _add_buffer(model, "bias", bias), _add_buffer(model, "weight", weight)
    if observer:
        observer.update_arg(0, folded)
    convolution.args, convolution.kwargs = tuple({**layer, "weight": observer or folded}.values()), {}
    norm.replace_all_uses_with(convolution)
    model.graph.erase_node(norm)


def _add_buffer(model: fx.GraphModule, role: str, tensor: Tensor) -> fx.Node:
    names = (f"_trt_quant_{role}_{number}" for number in itertools.count(len(model._buffers)))
    name = next(name for name in names if not hasattr(model, name))
    model.register_buffer(name, tensor.detach())
    return model.graph.get_attr(name)
