"""The paths by which released pickles name classes and functions that have since moved."""

from __future__ import annotations

import functools
import pkgutil
import sys
import types
from collections.abc import Mapping
from typing import Any

_MOVED = {
    "generation.calling": {"Caller": "generation.runner:LanguageModelRunner"},
    "quantization.menu": {"_InputsFirst": "quantization.rtn:_InputsFirst"},
    "quantization.narrowing": {
        "_narrow_inputs": "quantization.half_precision:_cast_inputs",
        "_widen_outputs": "quantization.half_precision:_cast_outputs",
    },
    "signature.likeness": {"Likeness": "signature.metadata:ModelMetadata"},
}


def register_moved_modules() -> None:
    """Make each old module importable. It imports nothing until a name is looked up in it."""
    for path, names in _MOVED.items():
        module = sys.modules[f"trt_quant.{path}"] = types.ModuleType(f"trt_quant.{path}")
        vars(module)["__getattr__"] = functools.partial(_find, names)


def _find(names: Mapping[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"trt_quant.{names[name]}")
