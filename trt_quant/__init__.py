"""Compile quantized PyTorch models to TensorRT engines that stay quantized."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trt_quant.compiler import compile
from trt_quant.errors import TrtQuantError, TrtQuantWarning
from trt_quant.quiet import quiet as _quiet

if TYPE_CHECKING:
    from trt_quant.checkpoints import from_pretrained
    from trt_quant.choosing import autoquant
    from trt_quant.detection import detect
    from trt_quant.generation.compiling import compile_language_model
    from trt_quant.inputs import Input
    from trt_quant.quantizer import TensorRTQuantizer
    from trt_quant.runtime.compiled import CompiledModule
    from trt_quant.saving.reading import load
    from trt_quant.verification import verify

__all__ = [
    "CompiledModule",
    "Input",
    "TensorRTQuantizer",
    "TrtQuantError",
    "TrtQuantWarning",
    "autoquant",
    "compile",
    "compile_language_model",
    "detect",
    "from_pretrained",
    "load",
    "verify",
]

# These load torch, which takes seconds, so each is imported on first use.
_HOMES = {
    "CompiledModule": "runtime.compiled",
    "Input": "inputs",
    "TensorRTQuantizer": "quantizer",
    "autoquant": "choosing",
    "compile_language_model": "generation.compiling",
    "detect": "detection",
    "from_pretrained": "checkpoints",
    "load": "saving.reading",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _quiet():
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
