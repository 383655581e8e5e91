"""Encodes operators and their arguments as JSON. A file can name only the operators that are allowed here.

A type that JSON lacks is an object whose one key names it.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload

from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError
from trt_quant.runtime.program import Reference

_FUNCTION_NAMES = {
    operator: "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ "
    "lshift rshift",
    math: "ceil floor trunc sqrt log2",
    torch: "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"round": round} | {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in _FUNCTION_NAMES.items()
    for name in names.split()
}
_HIGHER_ORDER = (
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "with_effects", "out_dtype"),
    *("auto_functionalized", "auto_functionalized_v2", "wrap_with_set_grad_enabled", "wrap_with_autocast"),
)
# These read or write files, import modules, or reach the network.
_REFUSED = (
    *("aten.from_file.", "aten.save.", "prim.", "debugprims.", "export.", "inductor.", "profiler."),
    *("c10d", "_c10d", "symm_mem."),
)
_LIBRARIES = {
    "trt_quant": "trt_quant.formats.ops",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchvision": "torchvision",
}

Kind = TypeVar("Kind")

_TORCH_KINDS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def name_of(function: Any) -> str | None:
    """Return the name under which a file stores the function, or None if it can't be stored."""
    if isinstance(function, OpOverload):
        return None if str(function).startswith(_REFUSED) else f"torch.ops.{function}"
    if isinstance(function, HigherOrderOperator):
        return f"torch.ops.higher_order.{function.name()}" if function.name() in _HIGHER_ORDER else None
    return next((name for name, known in _FUNCTIONS.items() if known is function), None)


def find(name: str) -> Callable[..., Any]:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found: Any = None
    match name.split("."):
        case ["torch", "ops", "higher_order", function] if function in _HIGHER_ORDER:
            importlib.import_module("torch._higher_order_ops")
            found = getattr(torch.ops.higher_order, function, None)
        case ["torch", "ops", library, function, overload]:
            _import_library(library)
            found = getattr(getattr(getattr(torch.ops, library), function, None), overload, None)
            if found is None:
                raise TrtQuantError(
                    f"the model calls {name}, which is not registered",
                    remedy=f"Import the library that defines the {library!r} operators before loading.",
                )
    if found is None or name_of(found) != name:
        raise TrtQuantError(
            f"it names {name!r:.100}, which is not an operator that a file may call",
            remedy="Compile the model again.",
        )
    return found


def _import_library(library: str) -> None:
    module = _LIBRARIES.get(library)
    if module and importlib.util.find_spec(module):
        with quiet():
            importlib.import_module(module)


def encode(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Reference():
            return {"value": value.name}
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            return {"dict": [encode([key, item]) for key, item in value.items()]}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step])}
        case complex():
            return {"complex": encode([value.real, value.imag])}
        case torch.device():
            return {"device": value.type}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {type(value).__name__: torch_name(value)}
    if name := name_of(value):
        return {"operator": name}
    raise TrtQuantError(
        f"the model uses {value!r:.100}, which a file can't hold",
        remedy="Use tensors, plain values and registered operators (see torch.library.custom_op).",
    )


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in _TORCH_KINDS:
        return torch_constant(content, _TORCH_KINDS[kind])
    makers: dict[str, Any] = {
        "float": float,
        "value": Reference,
        "tuple": tuple,
        "dict": dict,
        "slice": lambda parts: slice(*parts),
        "complex": lambda parts: complex(*parts),
        "device": torch.device,
        "operator": find,
    }
    return makers[kind](decode(content))


def torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def torch_constant(name: str, kind: type[Kind]) -> Kind:
    # Not getattr, which imports some of torch's submodules.
    constant = vars(torch).get(name)
    if not isinstance(constant, kind):
        raise ValueError(f"{name!r} is no torch.{kind.__name__}")
    return constant
