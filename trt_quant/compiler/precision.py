"""Reads the settings that ask for an FP32 model to be computed in 16 bits."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from trt_quant.common.quiet import warn
from trt_quant.common.tensors import HALF_TYPES
from trt_quant.errors import TrtQuantError
from trt_quant.upstream import torch_tensorrt
from trt_quant.upstream.settings import overloads

_QUANTIZED_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2)
_OTHER_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Autocast:
    """The type for an FP32 model's float remainder, and the calls that stay in FP32.

    Attributes:
        excluded_nodes: Regular expressions for the start of a module's path or of an exported node's name.
        excluded_ops: The names of operators.
    """

    dtype: torch.dtype
    excluded_nodes: tuple[str, ...] = ()
    excluded_ops: tuple[str, ...] = ()

    @staticmethod
    def take_from(settings: dict[str, Any]) -> Autocast | None:
        """Remove the settings that this stands for. Those that have no effect stay, and get their warning."""
        enabled = _types("enabled_precisions", settings.pop("enabled_precisions", None))
        is_on = settings.pop("enable_autocast", False)
        if not isinstance(is_on, bool):
            raise _invalid("enable_autocast", is_on, "True or False")
        types = [dtype for dtype in HALF_TYPES if dtype in enabled]
        if not (types or is_on):
            return None
        named = _types("autocast_low_precision_type", settings.pop("autocast_low_precision_type", None))
        if len(named) > 1 or not set(named) <= set(HALF_TYPES):
            raise _invalid("autocast_low_precision_type", named, "torch.float16 or torch.bfloat16")
        patterns = _listed(settings.pop("autocast_excluded_nodes", None))
        try:
            patterns = [re.compile(pattern).pattern for pattern in patterns]
        except (re.error, TypeError):
            raise _invalid("autocast_excluded_nodes", patterns, "regular expressions") from None
        operators = (
            str(overload)
            for one in _listed(settings.pop("autocast_excluded_ops", None))
            for overload in overloads(one, "autocast_excluded_ops")
        )
        return Autocast([*named, *types, torch.float16][0], tuple(sorted(patterns)), tuple(sorted(operators)))


def warn_of_unused_formats(enabled_precisions: Any) -> None:
    """For a model that is not quantized. Early versions of TensorRT would have calibrated it."""
    if named := [one for one in _types("enabled_precisions", enabled_precisions) if one in _QUANTIZED_TYPES]:
        warn(
            f"enabled_precisions has {named[0]}, which has no effect: the model is not quantized. "
            "Quantize it first, with ModelOpt or trt_quant.quantize()."
        )


def _listed(value: Any) -> list[Any]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | torch._ops.OpOverloadPacket)
    return list(value) if is_many else [] if value is None else [value]


def _types(setting: str, value: Any) -> list[torch.dtype]:
    """Accept torch's types, Torch-TensorRT's, and their names, as the command line passes them."""
    found = []
    for one in re.findall(r"[\w.]+", value) if isinstance(value, str) else _listed(value):
        if isinstance(one, torch_tensorrt.dtype):
            one = one.try_to(torch.dtype, use_default=False)
        elif isinstance(one, str):
            name = one.lower().removeprefix("torch.")
            one = vars(torch).get(_OTHER_NAMES.get(name, name))
        if not isinstance(one, torch.dtype):
            raise _invalid(setting, value, "types, such as torch.float16")
        found.append(one)
    return found


def _invalid(setting: str, value: Any, words: str) -> TrtQuantError:
    return TrtQuantError(f"the setting {setting!r} can't be {value!r:.60}", remedy=f"Give {words}.")
