"""Saves a model with packed weights as a checkpoint that `from_pretrained` reads."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trt_quant.checkpoints import diffusion, preprocessors
from trt_quant.checkpoints.folder import CONFIG, STATE_FILE
from trt_quant.checkpoints.methods import compressed_writing, own_layout
from trt_quant.checkpoints.preprocessors import find_tokenizer
from trt_quant.checkpoints.skeleton import was_conv1d
from trt_quant.checkpoints.state_file import LEGACY_FILES, write_state
from trt_quant.common.files import FilePath, as_path
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import quiet
from trt_quant.detection.experts.packed import ExpertInputs, ExpertWeights
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight
from trt_quant.formats.state import QuantizationState, for_safetensors

# An earlier checkpoint's files, which would be read in place of ours. Any other file is the user's.
_SIDE_FILES = (STATE_FILE, *LEGACY_FILES, "hf_quant_config.json")
_WEIGHT_SUFFIX = r"((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)"


def with_saving(model: nn.Module) -> nn.Module:
    """Override ``save_pretrained``, whose own code would write packed weights under keys that nothing reads.

    The override is on the instance, since the model must keep its class.
    """
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = functools.partial(save_checkpoint, model)  # type: ignore[assignment]
    return model


def save_checkpoint(
    model: Any, save_directory: FilePath, max_shard_size: int | str = "5GB", **options: Any
) -> None:
    """Write the config and the weights, with the tokenizer and processor that were beside the float model.

    The layout is that of compressed-tensors if it can express the model, and else trt_quant's own.
    """
    defaults = inspect.signature(getattr(type(model), "save_pretrained", save_checkpoint)).parameters
    changed = {
        name for name in options if name not in defaults or options[name] is not defaults[name].default
    }
    if unknown := sorted(changed - {"safe_serialization"}):
        raise TrtQuantError(f"`{unknown[0]}` does not apply to a quantized model", remedy="Leave it out.")
    is_diffusers = isinstance(getattr(model, "config", None), dict) and hasattr(model, "to_json_string")
    if not (is_diffusers or hasattr(model, "main_input_name")):
        raise TrtQuantError(
            "only models of transformers and diffusers have a checkpoint layout",
            where=type(model).__name__,
            remedy="Compile it and save the engine, or save the module with torch.save.",
        )
    require_packages("huggingface_hub")
    _check_can_store(model)
    folder, source = as_path(save_directory), preprocessors.source_folder(model)
    if source is not None and folder.exists() and folder.samefile(source):
        raise TrtQuantError(
            "this would replace the checkpoint that the model came from",
            where=str(folder),
            remedy="Give another folder.",
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier checkpoint stays whole until all the new files are written.
        with quiet(), tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
            stem = diffusion.WEIGHTS if is_diffusers else "model"
            settings = _write_weights(model, Path(partial), stem, max_shard_size)
            config = model.to_json_string() if is_diffusers else _config_of(model)
            written = {**json.loads(config), "quantization_config": settings}
            Path(partial, CONFIG).write_text(json.dumps(written, indent=2) + "\n")
            if not is_diffusers:
                _write_companions(model, Path(partial), source)
            weights = re.compile(stem + _WEIGHT_SUFFIX)
            for old in list(folder.iterdir()):
                is_ours = old.name in _SIDE_FILES or weights.fullmatch(old.name)
                if is_ours and not Path(partial, old.name).exists():
                    old.unlink()
            for file in [path for path in Path(partial).rglob("*") if path.is_file()]:
                os.renames(file, folder / file.relative_to(partial))
    except OSError as error:
        cause = f"it could not be written ({error.strerror or error})"
        raise TrtQuantError(
            cause, where=str(folder), remedy="Free some space, or give another folder."
        ) from error


def _check_can_store(model: nn.Module) -> None:
    """Refuse what other libraries' checkpoints can have, and neither of our layouts can."""
    for path, module in model.named_modules():
        if isinstance(module, ExpertInputs) or (
            isinstance(module, ExpertWeights) and module.factor is not None
        ):
            feature = "scales or input quantizers for each expert"
        elif "output_quantizer" in module._modules:
            feature = "a quantizer on a layer's output"
        elif was_conv1d(module) and "weight" in module._parameters:
            feature = "a float Conv1D with a transposed weight"
        else:
            continue
        remedy = "Keep the checkpoint that it came from, or save the module with torch.save."
        raise TrtQuantError(f"save_pretrained can't store {feature}", where=path, remedy=remedy)


def _write_weights(model: Any, folder: Path, stem: str, max_shard_size: int | str) -> dict[str, Any]:
    """Write the shards and the state file, and return the ``quantization_config``."""
    from huggingface_hub import save_torch_state_dict

    whole = QuantizationState.of(model)
    # The loader ties these again.
    tied = {
        name for name, source in _ties_of(model) if whole.weights.get(name, name) is whole.weights.get(source)
    }
    tied -= {f"{path}.weight" for path in whole.inputs}
    state = whole.replace(weights={name: one for name, one in whole.weights.items() if name not in tied})
    beside = QuantizationState(input_scales=state.input_scales, output_scales=state.output_scales)
    if stem == "model" and compressed_writing.can_express(model, whole):
        settings, tensors = compressed_writing.layout_of(model, state)
        for name, table in compressed_writing.tables_of(model, state).items():
            beside.table_scales[name.rpartition(".")[0]] = table.format.element, table.scale
    else:
        settings, tensors = own_layout.layout_of(state)
    save_torch_state_dict(
        for_safetensors(_float_tensors(model) | tensors),
        folder,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=max_shard_size,
        metadata={"format": "pt"},
    )
    write_state(beside, folder)
    return settings


def _float_tensors(model: Any) -> dict[str, Tensor]:
    """Return the float parameters and buffers. Tied ones are stored under their source's name only."""
    modules = model.named_modules(remove_duplicate=False)
    ours = {path for path, module in modules if isinstance(module, PackedWeight | InputQuantizer)}
    state = model.state_dict(keep_vars=True)
    tied = {name for name, source in _ties_of(model) if state.get(source) is state.get(name)}
    return {key: one for key, one in state.items() if key not in tied and key.rpartition(".")[0] not in ours}


def _ties_of(model: nn.Module) -> Iterable[tuple[str, str]]:
    """Return each tied weight's name and its source's. diffusers ties none."""
    return getattr(model, "all_tied_weights_keys", {}).items()


def _config_of(model: Any) -> str:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return config.to_json_string()


def _write_companions(model: Any, folder: Path, source: Path | None) -> None:
    """Write the generation config, and copy the sentence head, the tokenizer and the processor."""
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if source is not None and hasattr(model, "sentence_head"):
        from trt_quant.checkpoints.sentences import SentenceModules

        SentenceModules(source).copy_to(folder)
    if (tokenizer := find_tokenizer(model)) is not None:
        tokenizer.save_pretrained(folder)
    for file in (
        source / name for name in preprocessors.PROCESSOR_FILES if source and (source / name).exists()
    ):
        shutil.copyfile(file, folder / file.name)
