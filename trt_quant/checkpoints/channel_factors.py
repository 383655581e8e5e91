"""Keeps beside a checkpoint the factors by which `quantize` rescaled channels. Swapped adapters need them."""

from __future__ import annotations

import base64
import json
from pathlib import Path

import numpy as np
from torch import nn

from trt_quant.checkpoints.config import Settings
from trt_quant.common.text import first_line
from trt_quant.formats.attach import CHANNEL_FACTORS

FILE = "channel_factors.json"
"""For each layer, its inputs' and its outputs' factors: null, or little-endian FP32 in Base64."""


def write_factors(model: nn.Module, folder: Path) -> None:
    layers = {
        path: [None if one is None else base64.b64encode(one.astype("<f4")).decode() for one in factors]
        for path, module in model.named_modules()
        if (factors := vars(module).get(CHANNEL_FACTORS))
    }
    if layers:
        (folder / FILE).write_text(json.dumps(layers))


def read_factors(model: nn.Module, folder: Path) -> None:
    if (layers := Settings.read_if_present(folder, FILE)) is None:
        return
    for path, texts in layers.values.items():
        try:
            inputs, outputs = (
                None if text is None else np.frombuffer(base64.b64decode(text, validate=True), "<f4").copy()
                for text in texts
            )
            vars(model.get_submodule(path))[CHANNEL_FACTORS] = inputs, outputs
        except (AttributeError, TypeError, ValueError) as error:
            raise layers.error(path, f"can't be read ({first_line(error)})") from error
