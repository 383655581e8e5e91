"""Compile quantized PyTorch models to TensorRT engines that stay quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trt_quant.api.compiling import compile
from trt_quant.common.imports import lazy_exports, register_moved_modules
from trt_quant.errors import TrtQuantError, TrtQuantWarning

if TYPE_CHECKING:
    from trt_quant.api.compiled import CompiledModule, load
    from trt_quant.api.evaluating import evaluate
    from trt_quant.api.language_models import compile_language_model
    from trt_quant.api.quantizing import autoquant, quantize
    from trt_quant.api.submodules import compile_submodule
    from trt_quant.api.verifying import verify
    from trt_quant.checkpoints.loading import from_pretrained
    from trt_quant.detection import detect
    from trt_quant.quantization.pt2e import TensorRTQuantizer
    from trt_quant.signature.inputs import Input

__all__ = [
    "CompiledModule",
    "Input",
    "TensorRTQuantizer",
    "TrtQuantError",
    "TrtQuantWarning",
    "autoquant",
    "compile",
    "compile_language_model",
    "compile_submodule",
    "detect",
    "evaluate",
    "from_pretrained",
    "load",
    "quantize",
    "verify",
]

# These load torch, which takes seconds, so each is imported on first use.
__getattr__ = lazy_exports(
    __name__,
    {
        "CompiledModule": "api.compiled",
        "Input": "signature.inputs",
        "TensorRTQuantizer": "quantization.pt2e",
        "autoquant": "api.quantizing",
        "compile_language_model": "api.language_models",
        "compile_submodule": "api.submodules",
        "detect": "detection",
        "evaluate": "api.evaluating",
        "from_pretrained": "checkpoints.loading",
        "load": "api.compiled",
        "quantize": "api.quantizing",
        "verify": "api.verifying",
    },
)
register_moved_modules()


def __dir__() -> list[str]:
    return __all__
