"""`from_pretrained`: from a folder to a model of transformers or diffusers with packed weights."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trt_quant.checkpoints import diffusion, skeleton
from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.experts import read_experts
from trt_quant.checkpoints.filling import Filler, account_for_leftovers
from trt_quant.checkpoints.folder import CONFIG, STATE_FILE, resolve_folder
from trt_quant.checkpoints.folding import fits, unfold
from trt_quant.checkpoints.methods import Method, choose_method, own_layout
from trt_quant.checkpoints.methods.base import QuantizedLayer
from trt_quant.checkpoints.names import Names, TransformersNames
from trt_quant.checkpoints.shards import Shards
from trt_quant.checkpoints.state_file import read_state
from trt_quant.checkpoints.writing import with_saving
from trt_quant.common.context import isolated
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged, first_line
from trt_quant.errors import TrtQuantError
from trt_quant.formats.smoothing import attach_smoothing_scales
from trt_quant.formats.state import MALFORMED, QuantizationState


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> nn.Module:
    """Load a quantized or float checkpoint as a model of transformers or diffusers that runs on the CPU.

    It needs none of the libraries that quantize. Quantized weights stay packed. No pickle and no code from
    the checkpoint is run. A sentence-transformers model also returns ``sentence_embedding``.

    Args:
        folder_or_hub_id: A folder with ``config.json`` and safetensors files, or a model's name on the Hub.
        dtype: The type of activations and float weights. The default is the checkpoint's own.
        revision: A branch, tag or commit, for a model on the Hub.
        subfolder: A part of a diffusers pipeline, such as "vae". The default is its transformer or UNet.
    """
    if dtype is not None and dtype not in skeleton.DTYPES.values():
        raise TrtQuantError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
    require_packages("transformers")
    config = Settings.read(resolve_folder(folder_or_hub_id, revision, subfolder), CONFIG)
    load = _from_diffusers if diffusion.is_diffusers_config(config) else _from_transformers
    with isolated(fork_rng=False):
        model, notes = load(config, dtype)
        # The state file stays behind when another library saves a float model over ours.
        is_quantized = "quantization_config" in config.values
        state = read_state(config.file.parent) if is_quantized else QuantizationState()
        # Some classes, such as DeBERTa's, make FP32 parameters in any model, and then fail in 16 bits.
        for parameter in model.parameters() if state.dtype else ():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.to(dtype or state.dtype)
        _attach_smoothing_scales(model, state, config.file.parent)
    for note in notes:
        warn(f"{os.fspath(folder_or_hub_id)}: {note}")
    return with_saving(model.eval())


def _attach_smoothing_scales(model: nn.Module, state: QuantizationState, folder: Path) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    remedy = "Save the model to an empty folder."
    for path in state.input_scales | state.output_scales:
        if path not in modules:
            cause = f"it has smoothing scales for {path!r}, which is no module of {type(model).__name__}"
            raise TrtQuantError(cause, where=str(folder), remedy=remedy)
    try:
        if fits(model, state):
            unfold(model, state)
        else:
            warn(f"{folder / STATE_FILE} is for other weights, so any smoothing scales stay folded.")
    except MALFORMED as error:
        cause = f"its smoothing scales don't fit the weights ({first_line(error)})"
        raise TrtQuantError(cause, where=str(folder / STATE_FILE), remedy=remedy) from error
    # Those that an earlier release folded stay folded.
    if not state.folds:
        for path in state.input_scales | state.output_scales:
            attach_smoothing_scales(
                modules[path], state.input_scales.get(path), state.output_scales.get(path)
            )


def _from_transformers(config: Settings, dtype: torch.dtype | None) -> tuple[nn.Module, list[str]]:
    from trt_quant.checkpoints.sentences import SentenceModules

    sentence = SentenceModules(config.file.parent)
    with Shards(config.file.parent) as shards:
        dtype = dtype or skeleton.own_dtype(config, shards)
        with skeleton.limiting_modules(config, shards):
            model = skeleton.build(config, dtype, headless=bool(sentence))
        skeleton.drop_unstored_pooler(model, shards.entries, bool(sentence))
        is_own_layout = config.child("quantization_config").values.get("quant_method") == own_layout.METHOD
        names = TransformersNames(model, verbatim=is_own_layout)
        filler, notes = _read(model, config, shards, names)
        # Only now that the stored shapes have confirmed the config's sizes.
        skeleton.compute_unsaved(model, filter(names.may_be_missing, model.state_dict()), config, shards)
        filler.finish()
    sentence.attach_to(model, dtype)
    return model, notes + sentence.notes


def _from_diffusers(config: Settings, dtype: torch.dtype | None) -> tuple[nn.Module, list[str]]:
    if importlib.util.find_spec("diffusers") is None:
        raise TrtQuantError(
            "this is a model of diffusers", where=str(config.file), remedy="Run: pip install diffusers"
        )
    with Shards(config.file.parent, diffusion.WEIGHTS) as shards:
        with skeleton.limiting_modules(config, shards):
            model = diffusion.build(config, dtype or skeleton.own_dtype(config, shards))
        filler, notes = _read(model, config, shards, diffusion.DiffusersNames(model))
        filler.finish()
    return model, notes


def _read(model: Any, config: Settings, shards: Shards, names: Names) -> tuple[Filler, list[str]]:
    """Read the checkpoint's tensors for the empty model. Also return the warnings to give."""
    method = choose_method(config, shards, names)
    method.prepare(model)
    filler = Filler(model, shards, names)
    for stack in read_experts(model, shards, names, method):
        filler.add_experts(stack)
    for layer in _layers(model, shards, names):
        for parameter, quantization in method.read(layer).items():
            filler.add_quantized(layer, parameter, quantization)
    filler.add_plain_tensors()
    notes = account_for_leftovers(model, shards, names, method.quantizes_kv_cache)
    if method.missing_input_scales:
        notes.append(
            f"the checkpoint lacks {abridged(method.missing_input_scales)}, so those inputs stay in float"
        )
    if type(method) is not Method and not filler.quantized and not method.quantizes_kv_cache:
        notes.append("the config says that the model is quantized, but every stored weight is in float")
    return filler, notes


def _layers(model: nn.Module, shards: Shards, names: Names) -> list[QuantizedLayer]:
    layers: dict[str, QuantizedLayer] = {}
    for key in shards.entries:
        if (name := names.module(key)) is None:
            continue
        stored_name, _, part = key.rpartition(".")
        layer = layers.setdefault(name, QuantizedLayer(name, stored_name, model.get_submodule(name), shards))
        if part in layer:
            raise shards.error(key, f"appears twice, also as {layer.keys[part]}")
        layer.keys[part] = key
    return list(layers.values())
