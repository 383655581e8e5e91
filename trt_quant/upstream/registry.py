"""Torch-TensorRT's converters and decompositions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

import trt_quant.upstream.loading  # noqa: F401

# isort: split
from torch_tensorrt.dynamo.conversion import _ConverterRegistry as upstream
from torch_tensorrt.dynamo.lowering import get_decompositions
from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
    ATEN_POST_LOWERING_PASSES,
    ATEN_PRE_LOWERING_PASSES,
)

Converter = TypeVar("Converter", bound=Callable[..., Any])


def converter(
    target: Any, when: Callable[[fx.Node], bool] = lambda node: True
) -> Callable[[Converter], Converter]:
    """Register a converter in Torch-TensorRT's registry, above the stock ones."""
    return upstream.dynamo_tensorrt_converter(
        target,
        priority=upstream.ConverterPriority.HIGH,
        supports_dynamic_shapes=True,
        capability_validator=lambda node, settings=None: when(node),
    )


def find_converter(node: fx.Node, settings: Any) -> Any | None:
    """Return the first entry of the registry that accepts the node, or None.

    The registry's own lookup checks every entry on each call, and takes its settings from a global.
    """
    for known in (node, *node.all_input_nodes):
        # Some validators read types from this older field.
        if "tensor_meta" not in known.meta and isinstance(fake := known.meta.get("val"), Tensor):
            known.meta["tensor_meta"] = TensorMetadata(fake.shape, fake.dtype, False, (), None, False, {})
    for entry in _by_priority(node.target):
        if entry.capability_validator(node, settings) and (
            entry.supports_dynamic_shapes
            or settings.assume_dynamic_shape_support
            or not upstream.node_has_dynamic_shapes(node)
        ):
            return entry
    return None


def _by_priority(target: Any) -> list[Any]:
    """A user's converter that outranks the stock ones of an ATen operator outranks ours too."""
    entries = upstream.DYNAMO_ATEN_CONVERTERS.get(target, [])
    if getattr(target, "namespace", None) != "aten":
        return entries
    above_stock = itertools.takewhile(lambda entry: _package_of(entry) != "torch_tensorrt", entries)
    return [*filter(is_third_party, above_stock), *entries]


def _package_of(entry: Any) -> str:
    return str(getattr(entry.converter_implementation, "__module__", "")).partition(".")[0]


def is_excluded(node: fx.Node, settings: Any) -> bool:
    """Whether ``torch_executed_ops`` names the node's operator."""
    excluded = settings.torch_executed_ops
    return bool(excluded) and (
        node.target in excluded or upstream.ConverterRegistry.qualified_name_or_str(node.target) in excluded
    )


@functools.cache
def decompositions(
    experimental: bool = False, attention: bool = False, fp32_accumulation: bool = False
) -> Mapping[Any, Callable[..., Any]]:
    return get_decompositions(experimental, attention, False, fp32_accumulation)


def third_party_converters() -> list[tuple[str, Any]]:
    """Return the converters that neither Torch-TensorRT nor this package registered."""
    return [
        (str(target), entry)
        for target, entries in upstream.DYNAMO_ATEN_CONVERTERS.items()
        for entry in entries
        if is_third_party(entry)
    ]


def third_party_passes() -> list[str]:
    """Return the names of the lowering passes that the user has added to Torch-TensorRT's."""
    return [
        getattr(one, "__name__", repr(one))
        for manager in (ATEN_PRE_LOWERING_PASSES, ATEN_POST_LOWERING_PASSES)
        for one in manager.passes
        if not str(getattr(one, "__module__", "")).startswith("torch_tensorrt.")
    ]


def is_third_party(entry: Any) -> bool:
    return _package_of(entry) not in ("torch_tensorrt", "trt_quant")
