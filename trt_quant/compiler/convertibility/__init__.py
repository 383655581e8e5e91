"""Decides which calls may be part of an engine.

That a converter accepts a call does not show that it gets it right. So a call needs an operator and types
from `forms`, which the conformance tests cover, and arguments within `limits`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

import trt_quant.converters  # noqa: F401  (registers them)
from trt_quant.compiler.convertibility.forms import ANY, TESTED_TYPES
from trt_quant.compiler.convertibility.limits import fits_attention_layer, why_beyond_limits
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import fake_of, is_empty
from trt_quant.ir.operators import aten
from trt_quant.report.reasons import Cause, Reason
from trt_quant.upstream import registry

__all__ = ["fits_attention_layer", "why_not_convertible"]

_MAX_RANK = 8


def why_not_convertible(node: fx.Node, settings: Any) -> Reason | None:
    """Return why PyTorch must run the call, or None if it can be part of an engine."""
    if registry.is_excluded(node, settings):
        return Cause.EXCLUDED_OPERATOR()
    converter = registry.find_converter(node, settings)
    if converter is None:
        return Cause.NO_CONVERTER()
    if converter.requires_output_allocator:
        return Cause.DATA_DEPENDENT_RESULT()
    if node.target is DEQUANTIZE:
        return None
    tensors = _tensors_of(node)
    # Triton takes a plan with a uint8 input, and needs the whole model in it.
    if not settings.require_full_compilation and any(_is_image_cast(node, fake) for fake in tensors):
        return Cause.UINT8_INPUT()
    types = dict.fromkeys(fake.dtype for fake in tensors if not _is_image_cast(node, fake))
    for dtype in (dtype for dtype in types if dtype not in ANY):
        return Cause.UNSUPPORTED_TYPE(dtype=dtype)
    # Quantizers have tests of their own, and the user is responsible for a converter that they registered.
    if _is_quantizer(node) or registry.is_third_party(converter):
        return None
    if node.target not in TESTED_TYPES:
        return Cause.UNTESTED_FORM(form="this operator")
    for dtype in (dtype for dtype in types if dtype not in TESTED_TYPES[node.target]):
        return Cause.UNTESTED_FORM(form=f"this operator in {dtype}")
    if any(map(is_empty, tensors)):
        return Cause.UNTESTED_FORM(form="a call with an empty tensor")
    if any(fake.dim() > _MAX_RANK for fake in tensors):
        return Cause.UNTESTED_FORM(form=f"a tensor of more than {_MAX_RANK} dimensions")
    return why_beyond_limits(node)


def _tensors_of(node: fx.Node) -> list[Tensor]:
    """The fake values of the call's operands, and of those of its results that are used."""
    has_several = isinstance(fake_of(node), list | tuple)
    results = [user for user in node.users if user.users] if has_several else [node]
    fakes = pytree.tree_leaves(fake_of([*results, *node.all_input_nodes]))
    return [fake for fake in fakes if isinstance(fake, Tensor)]


def _is_image_cast(node: fx.Node, fake: Tensor) -> bool:
    """TensorRT takes uint8 only as an input that it casts to a float."""
    return (
        fake.dtype == torch.uint8
        and node.target is aten._to_copy.default
        and fake_of(node).is_floating_point()
        and node.args[0].op == "placeholder"
    )


def _is_quantizer(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "trt_quant" or str(node.target).endswith(
        "quantize_op.default"
    )
