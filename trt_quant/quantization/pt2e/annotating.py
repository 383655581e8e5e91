"""The quantizer: it writes a `Placement` into the graph as torchao's annotations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from trt_quant.common.quiet import warn
from trt_quant.errors import TrtQuantError
from trt_quant.formats.element import ELEMENTS
from trt_quant.ir.graph import module_name
from trt_quant.ir.operators import CONVOLUTIONS, operator_of
from trt_quant.quantization.pt2e import observers
from trt_quant.quantization.pt2e.config import SETTINGS, Config, check_keys
from trt_quant.quantization.pt2e.placement import Edge, Placement, Rounding
from trt_quant.upstream.torch_patches import is_preparing_qat

_CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_OVERLOAD = "trt_quant_overload"


class TensorRTQuantizer(Quantizer):
    """Puts each Q/DQ where TensorRT fuses it, for ``prepare_pt2e`` and ``prepare_qat_pt2e``.

    Args:
        format: "int8", "fp8", or "float" to quantize only what the rules below name.
        calibration: "minmax", "percentile", or "histogram" for the least squared error.
        percentile: The share of an activation's nonzero magnitudes that "percentile" leaves unclipped.
        attention: Whether to quantize ``scaled_dot_product_attention``. That pays only with
            ``compile(..., quantize_attention=True)``, so by default it stays in float.
        modules: For a module's name, or a pattern with ``*``: a format, or a dict of the settings above.
        module_types: The same for a class, or its name.
    """

    def __init__(
        self,
        format: str = "int8",
        *,
        calibration: str = "minmax",
        percentile: float = 99.99,
        attention: bool | None = None,
        modules: Mapping[str, Any] | None = None,
        module_types: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        everywhere = dict(zip(SETTINGS, (format, calibration, percentile, attention), strict=True))
        self._config = Config(everywhere, modules, module_types)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> TensorRTQuantizer:
        """From the constructor's arguments as plain data, such as a JSON or YAML file's."""
        if not isinstance(config, Mapping):
            raise TrtQuantError(f"the configuration is a {type(config).__name__}", remedy="Pass a dict.")
        check_keys(config, (*SETTINGS, "modules", "module_types"), None)
        return cls(**config)

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        self._config.check_rules_apply(model.graph)
        placement, training = Placement(model.graph, self._config), is_preparing_qat()
        if not placement.edges:
            warn(
                "TensorRTQuantizer found no layer to quantize. It leaves grouped convolutions and layers "
                'narrower than 16 in float, unless `modules` gives them a format: {"name": "int8"}.'
            )
        # An earlier quantizer in a composition keeps its nodes.
        taken = {node for _, node in placement.edges if Q_ANNOTATION_KEY in node.meta}
        first_edges: dict[object, Edge] = {}
        for edge in sorted(
            (edge for edge in placement.edges if edge[1] not in taken), key=lambda edge: edge[1]
        ):
            operand, node = edge
            first = first_edges.setdefault(placement.scale_of(edge), edge)
            annotation = node.meta.setdefault(
                Q_ANNOTATION_KEY, QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
            )
            annotation.input_qspec_map[operand] = (
                _spec(placement.edges[edge], module_name(node), training)
                if first is edge
                else SharedQuantizationSpec(first)
            )
        if training and placement.edges:
            _keep_batch_norms_apart(model.graph)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """`annotate` has checked the settings against the graph, and places nothing that could be invalid."""

    def prepare_obs_or_fq_callback(self, model: fx.GraphModule, observers: Any) -> None:
        for node in model.graph.nodes:
            node.target = node.meta.pop(_OVERLOAD, node.target)


def _keep_batch_norms_apart(graph: fx.Graph) -> None:
    """Hides convolutions from torchao's QAT rewrite, which matches overloads, until the callback.

    That rewrite resets a batch norm's epsilon and drops the annotation of a skip input after one, and only
    INT8 layers get folded again. With per-channel weights it is needless: we fold on converting.
    """
    for node in graph.nodes:
        if operator_of(node) in CONVOLUTIONS and any(
            "batch_norm" in operator_of(user) for user in node.users
        ):
            node.meta[_OVERLOAD], node.target = node.target, node.target.overloadpacket


def _spec(rounding: Rounding, where: str, training: bool) -> QuantizationSpec:
    element, is_weight = ELEMENTS[rounding.settings.format], rounding.axis is not None
    if training:
        module: Any = observers.PerChannelFakeQuantizer if is_weight else observers.FakeQuantizer
    else:
        module = observers.PerChannelWeightObserver if is_weight else observers.ActivationObserver
    return QuantizationSpec(
        dtype=_CODE_TYPES[element.name],
        observer_or_fake_quant_ctr=module.with_args(settings=rounding.settings, where=where),
        quant_min=-element.high if is_weight else element.low,
        quant_max=element.high,
        qscheme=torch.per_channel_symmetric if is_weight else torch.per_tensor_symmetric,
        ch_axis=rounding.axis,
    )
