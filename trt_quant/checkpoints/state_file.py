"""The file beside a checkpoint with what its layout has no place for: smoothing and table scales."""

from __future__ import annotations

import base64
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.folder import STATE_FILE, file_in
from trt_quant.checkpoints.shards import Shards
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.formats import FP8, INT8
from trt_quant.formats.state import MALFORMED, QuantizationState, for_safetensors

_LEGACY_TABLES, _LEGACY_SMOOTHING = "table_scales.json", "channel_factors.json"
LEGACY_FILES = (_LEGACY_TABLES, _LEGACY_SMOOTHING)

_DESCRIPTION = "trt_quant_state"


def write_state(state: QuantizationState, folder: Path) -> None:
    description, tensors = state.serialize()
    if tensors or state.dtype:
        metadata = {_DESCRIPTION: json.dumps(description)}
        (folder / STATE_FILE).write_bytes(safetensors.torch.save(for_safetensors(tensors), metadata))


def read_state(folder: Path) -> QuantizationState:
    """Return the folder's state, which is empty unless trt_quant wrote the checkpoint."""
    # Saving removes the legacy files, so beside a state file they are the newer ones.
    if not (folder / STATE_FILE).exists() or any((folder / name).exists() for name in LEGACY_FILES):
        return _read_legacy(folder)
    with Shards(folder, file := file_in(folder, STATE_FILE)) as shards:
        try:
            return QuantizationState.deserialize(json.loads(shards.metadata[file][_DESCRIPTION]), shards.take)
        except MALFORMED as error:
            cause = f"it can't be read ({first_line(error)})"
            raise TrtQuantError(cause, where=str(file), remedy="Upgrade trt-quant, or save again.") from error


def _read_legacy(folder: Path) -> QuantizationState:
    """Read the two JSON files of earlier releases. Smoothing scales are little-endian FP32 in Base64."""
    state = QuantizationState()
    if tables := Settings.read_if_present(folder, _LEGACY_TABLES):
        for path in tables.values:
            entry = tables.child(path)
            if not all(type(number) is float for number in entry.get("scale", list)):
                raise entry.error("scale", "must be a list of floats")
            element = FP8 if entry.get("element", str) == FP8.name else INT8
            state.table_scales[path] = element, torch.tensor(entry.get("scale", list))
    if layers := Settings.read_if_present(folder, _LEGACY_SMOOTHING):
        for path, texts in layers.values.items():
            try:
                for scales, text in zip((state.input_scales, state.output_scales), texts, strict=True):
                    if text is not None:
                        scales[path] = torch.tensor(
                            np.frombuffer(base64.b64decode(text, validate=True), "<f4")
                        )
            except MALFORMED as error:
                raise layers.error(path, f"can't be read ({first_line(error)})") from error
    return state
