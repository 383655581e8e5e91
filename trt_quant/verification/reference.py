"""Makes the model's eager run comparable with the simulator: in precision, ties and quantized softmax."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trt_quant.formats.element import ELEMENTS, FP8, INT8, Element
from trt_quant.ir.operators import swamping_fill
from trt_quant.report.report import Report
from trt_quant.runtime.artifact import Artifact
from trt_quant.signature.probe import Probe
from trt_quant.simulator import Network

_cudnn: Any = torch.backends.cudnn
_mkldnn: Any = torch.backends.mkldnn
_matmul: Any = torch.backends.cuda.matmul


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, which cuDNN uses by default, and 16-bit accumulation. These switches are process-wide.

    Torch has an older and a newer set of switches for TF32, and raises if they disagree, so both are set.
    """
    with contextlib.ExitStack() as restoring:
        for backend in (_matmul, _cudnn.conv, _cudnn.rnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn):
            restoring.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # An older switch can't be read once a newer one differs. It then still has its default.
        for_matmuls, for_cudnn = "highest", True
        with contextlib.suppress(RuntimeError):
            for_matmuls = torch.get_float32_matmul_precision()
        with contextlib.suppress(RuntimeError):
            for_cudnn = _cudnn.allow_tf32
        restoring.callback(torch.set_float32_matmul_precision, for_matmuls)
        restoring.callback(setattr, _cudnn, "allow_tf32", for_cudnn)
        torch.set_float32_matmul_precision("highest")
        _cudnn.allow_tf32 = False
        for backend in (_cudnn.conv, _cudnn.rnn, _mkldnn.conv, _mkldnn.rnn):
            backend.fp32_precision = "ieee"
        for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
            restoring.callback(
                setattr, _matmul, name, (getattr(_matmul, name), getattr(_matmul, f"{name}_split_k"))
            )
            setattr(_matmul, name, False)
        restoring.callback(setattr, _matmul, "allow_fp16_accumulation", _matmul.allow_fp16_accumulation)
        _matmul.allow_fp16_accumulation = False
        yield


def stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """Take the lower index first.

    A router's 16-bit scores often tie, and a different expert is not an error.
    """
    ranked = input.sort(dim=dim, descending=largest, stable=True)
    values, indices = (part.narrow(dim, 0, k).contiguous() if input.dim() else part for part in ranked)
    return torch.return_types.topk((values, indices))


@dataclass(frozen=True)
class Roundings:
    """Where the engines round and the model does not. The model's run is made to round there too.

    Attributes:
        softmaxes: The attentions whose softmax is quantized. One that is written out is its second matmul.
        written_out: The second matmul of each attention that is written out, and was rewritten to one call.
        types: The probes that a network holds in 16 bits. Unless an FP32 model's quantizer gets the same
            rounded input, some of its values land on the neighbouring step.
    """

    softmaxes: Mapping[Probe, Element] = field(default_factory=dict)
    written_out: frozenset[Probe] = frozenset()
    types: Mapping[Probe, torch.dtype] = field(default_factory=dict)

    @staticmethod
    def of(artifact: Artifact) -> Roundings:
        softmaxes, written_out, types = _reported_softmaxes(artifact.report), set(), {}
        for engine in artifact.engines:
            network = engine.kept_network()
            for probe, name in engine.probes.items():
                if network.tensors[name].dtype in ("float16", "bfloat16"):
                    types[probe] = network.tensors[name].torch_dtype
                if probe.kind == "matmul" and (attention := _attention_behind(network, name)):
                    written_out.add(probe)
                    if any(attention.inputs[4:5]):  # The softmax's scale.
                        is_int8 = attention.attributes["normalization_quantize_to_type"] == "int8"
                        softmaxes[probe] = INT8 if is_int8 else FP8
        return Roundings(softmaxes, frozenset(written_out), types)


def _reported_softmaxes(report: Report) -> dict[Probe, Element]:
    calls: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    types = {
        Probe(layer.name, "attention", next(calls[layer.name])): layer.softmax_type
        for layer in report.layers
        if layer.kind == "attention"
    }
    return {probe: ELEMENTS[name] for probe, name in types.items() if name}


def _attention_behind(network: Network, name: str) -> Any:
    layer = network.producer(name)
    while layer is not None and layer.kind in ("shuffle", "cast", "elementwise"):
        layer = network.producer(str(layer.inputs[0]))
    return layer if layer is not None and layer.kind == "attention" else None


def as_in_the_kernel(weights: Tensor, scores: Tensor, element: Element | None) -> Tensor:
    """Return the weights of an attention that is written out, given the input of its softmax.

    A query whose keys are all masked attends to them equally, as in FP32. FP16 gives rounding noise there.
    """
    is_swamped = (scores.amax(-1) <= swamping_fill(scores.dtype)).reshape(*weights.shape[:-1], 1)
    weights = torch.where(is_swamped, 1 / weights.shape[-1], weights)
    return weights if element is None else _round_softmax(element, weights)


def _round_softmax(element: Element, weights: Tensor) -> Tensor:
    """Quantize attention's weights, with 1 as the element type's largest value."""
    return (element.round(weights.float() * element.high) / element.high).to(weights.dtype)


def attend_with_rounded_softmax(
    element: Element,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute ``scaled_dot_product_attention`` with a quantized softmax."""
    if attn_mask is not None:
        attn_mask = (
            torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask.float()
        )
    if enable_gqa:
        key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
    _, weights = torch.ops.aten._scaled_dot_product_attention_math(
        query.float(), key.float(), value.float(), attn_mask, dropout_p, is_causal, scale=scale
    )
    return (_round_softmax(element, weights) @ value.float()).to(query.dtype)
