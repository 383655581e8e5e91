"""One file for each way of storing quantized weights, and the choice between them."""

from __future__ import annotations

from collections.abc import Callable

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.methods.base import Method
from trt_quant.checkpoints.methods.compressed_tensors import CompressedTensors
from trt_quant.checkpoints.methods.fp8 import Fp8
from trt_quant.checkpoints.methods.gptq_awq import AutoRound, AwqLayout, GptqLayout
from trt_quant.checkpoints.methods.modelopt import ModelOptLayout
from trt_quant.checkpoints.methods.mxfp4 import Mxfp4
from trt_quant.checkpoints.methods.own_layout import OwnLayout
from trt_quant.checkpoints.methods.torchao import TorchaoLayout, has_torchao_metadata
from trt_quant.checkpoints.names import Names
from trt_quant.checkpoints.shards import Shards

__all__ = ["Method", "choose_method"]

_FROM_CONFIG: dict[str, Callable[[Settings], Method]] = {
    "auto-round": AutoRound,
    "awq": AwqLayout,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": GptqLayout,
    "trt-quant": OwnLayout,
    "intel/auto-round": AutoRound,
    "mxfp4": Mxfp4,
}
# Files that tools write when config.json doesn't have the settings, and the method that each implies.
_SIDE_FILES = {"quantization_config.json": "", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def choose_method(config: Settings, shards: Shards, names: Names) -> Method:
    settings, name = _find_settings(config)
    exported = Settings.read_if_present(config.file.parent, "hf_quant_config.json")
    if name.startswith("modelopt") or (exported is not None and not name):
        return ModelOptLayout(
            [found for found in (exported, settings) if found is not None and found.values], config
        )
    if name == "torchao" or (not settings and has_torchao_metadata(shards)):
        return TorchaoLayout(shards, names)
    if name in _FROM_CONFIG:
        return _FROM_CONFIG[name](settings)
    if not settings:
        return Method()
    known = ", ".join(sorted([*(name for name in _FROM_CONFIG if "/" not in name), "modelopt", "torchao"]))
    cause = f"is {name!r}, which can't be read" if name else "is missing"
    raise settings.error("quant_method", cause, f"Use a checkpoint made with one of: {known}.")


def _find_settings(config: Settings) -> tuple[Settings, str]:
    for owner in (config, config.child("text_config")):
        for key in ("quantization_config", "compression_config"):
            if settings := owner.child(key):
                implied = "modelopt" if "quant_algo" in settings.values else ""
                return settings, _method_name(settings, implied)
    for file, implied in _SIDE_FILES.items():
        if found := Settings.read_if_present(config.file.parent, file):
            return found, _method_name(found, implied)
    return config.child("quantization_config"), ""


def _method_name(settings: Settings, implied: str) -> str:
    return settings.get("quant_method", str, implied).lower().replace("_", "-")
