"""Lazy exports, which keep torch from loading until it is needed, and the old paths that pickles name."""

from __future__ import annotations

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

from trt_quant.common.quiet import quiet

_MOVED = {
    "generation.calling": {"Caller": "generation.runner:LanguageModelRunner"},
    "quantization.menu": {"_InputsFirst": "quantization.rtn:_InputsFirst"},
    "quantization.narrowing": {
        "_narrow_inputs": "quantization.boundaries:cast_inputs",
        "_widen_outputs": "quantization.boundaries:cast_outputs",
    },
    "signature.likeness": {"Likeness": "signature.metadata:ModelMetadata"},
}


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a ``__getattr__`` for the package. `homes` maps each name to the submodule that defines it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with quiet():
            found = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, found)
        return found

    return find


def register_moved_modules() -> None:
    """Make each old module importable. It imports nothing until a name is looked up in it."""
    for path, names in _MOVED.items():
        spec = ModuleSpec(f"trt_quant.{path}", None)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(module)["__getattr__"] = functools.partial(_find, names)


def _find(names: Mapping[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"trt_quant.{names[name]}")
