"""Loads or compiles the engine when a TorchServe worker starts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

import trt_quant
from trt_quant.api.compiled import CompiledModule
from trt_quant.api.quantizing import quantize_by
from trt_quant.api.sources import compile_for
from trt_quant.checkpoints.sources import open_model
from trt_quant.common.gpu import require_gpu
from trt_quant.errors import TrtQuantError
from trt_quant.quantization.recipe import Recipe
from trt_quant.serving.settings import CONFIG_FILE, RECIPES, HandlerSettings
from trt_quant.serving.warmup import get_ready


def start(settings: HandlerSettings, folder: Path) -> CompiledModule:
    """Return the compiled model, ready to run. Anything that would fail on every request fails here."""
    if not settings.simulate:
        remedy = "To test on the CPU, package it with --simulate, which sets `simulate: true`."
        require_gpu("serving an engine", remedy, CONFIG_FILE)
    if settings.engine is not None:
        compiled = trt_quant.load(folder / settings.engine)
    else:
        model = open_model(str(folder / str(settings.checkpoint)), dtype=settings.dtype)
        if settings.torchao is not None:
            model = _quantized(model, settings.torchao)
        compiled = compile_for(model, settings.shapes(), target=settings.target)
    get_ready(compiled, settings.simulate, settings.check_plan)
    return compiled


def _quantized(model: Any, recipe: str) -> nn.Module:
    if trt_quant.detect(model):
        raise TrtQuantError(
            "the checkpoint is quantized already", where=CONFIG_FILE, remedy="Leave `torchao` out."
        )
    name, per_token_inputs = RECIPES[recipe]
    return quantize_by(
        model, Recipe("w8a8" if per_token_inputs else name.partition("/")[0], as_torchao=True), None
    )
