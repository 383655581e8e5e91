"""The reference for attention that was built with `quantize_attention`, which the model itself can't give."""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from trt_quant.formats.element import ELEMENTS, Element
from trt_quant.report.report import Report
from trt_quant.signature.probe import Probe


def rounded_softmaxes(report: Report) -> dict[Probe, Element]:
    """Return the attentions whose softmax the engines quantize, with each one's type."""
    calls: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    types = {
        Probe(layer.name, "attention", next(calls[layer.name])): layer.softmax_type
        for layer in report.layers
        if layer.kind == "attention"
    }
    return {probe: ELEMENTS[name] for probe, name in types.items() if name}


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
    """Compute ``scaled_dot_product_attention``, with a softmax of 1 as the element type's largest value."""
    if attn_mask is not None:
        attn_mask = (
            torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask.float()
        )
    if enable_gqa:
        key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
    _, weights = torch.ops.aten._scaled_dot_product_attention_math(
        query.float(), key.float(), value.float(), attn_mask, dropout_p, is_causal, scale=scale
    )
    return (element.round(weights * element.high) / element.high @ value.float()).to(query.dtype)
