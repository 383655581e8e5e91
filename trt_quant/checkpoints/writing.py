"""Saves a model with packed weights as a checkpoint that `from_pretrained` reads."""

from __future__ import annotations

import copy
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from trt_quant.checkpoints import channel_factors, diffusion, preprocessors
from trt_quant.checkpoints.folder import CONFIG
from trt_quant.checkpoints.methods import compressed_writing, own_layout
from trt_quant.checkpoints.preprocessors import find_tokenizer
from trt_quant.common.files import FilePath, as_path
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight

# An earlier checkpoint's files, which would be read in place of ours. Any other file is the user's.
_SIDE_FILES = (own_layout.TABLES, channel_factors.FILE, "hf_quant_config.json")
_WEIGHT_SUFFIX = r"((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)"


def save_checkpoint(
    model: Any, save_directory: FilePath, max_shard_size: int | str = "5GB", **options: Any
) -> None:
    """Write the config and the weights, with the tokenizer and processor that were beside the float model.

    The layout is that of compressed-tensors if it can express the model, and else trt_quant's own.
    """
    if unknown := sorted(options.keys() - {"safe_serialization"}):
        raise TrtQuantError(f"`{unknown[0]}` does not apply to a quantized model", remedy="Leave it out.")
    is_diffusers = isinstance(getattr(model, "config", None), dict) and hasattr(model, "to_json_string")
    if not (is_diffusers or hasattr(model, "main_input_name")):
        raise TrtQuantError(
            "only models of transformers and diffusers have a checkpoint layout",
            where=type(model).__name__,
            remedy="Compile it and save the engine, or save the module with torch.save.",
        )
    require_packages("safetensors", "huggingface_hub")
    folder, source = as_path(save_directory), preprocessors.source_folder(model)
    if source is not None and folder.exists() and folder.samefile(source):
        raise TrtQuantError(
            "this would replace the float checkpoint", where=str(folder), remedy="Give another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier checkpoint stays whole until all the new files are written.
        with quiet(), tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
            if is_diffusers:
                _write_diffusers(model, Path(partial), max_shard_size)
            else:
                _write(model, Path(partial), source, max_shard_size)
            channel_factors.write_factors(model, Path(partial))
            weights = re.compile((diffusion.WEIGHTS if is_diffusers else "model") + _WEIGHT_SUFFIX)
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


def _write(model: Any, folder: Path, source: Path | None, max_shard_size: int | str) -> None:
    settings, tensors, tables = compressed_writing.layout_of(model) or own_layout.layout_of(model)
    _write_tensors(_plain(model) | tensors, folder, "model", max_shard_size)
    if tables:
        (folder / own_layout.TABLES).write_text(json.dumps(tables))
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    written = {**json.loads(config.to_json_string()), "quantization_config": settings}
    (folder / CONFIG).write_text(json.dumps(written, indent=2) + "\n")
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


def _write_diffusers(model: Any, folder: Path, max_shard_size: int | str) -> None:
    settings, tensors, _ = own_layout.layout_of(model)
    _write_tensors(_plain(model) | tensors, folder, diffusion.WEIGHTS, max_shard_size)
    written = {**json.loads(model.to_json_string()), "quantization_config": settings}
    (folder / CONFIG).write_text(json.dumps(written, indent=2) + "\n")


def _write_tensors(tensors: dict[str, Tensor], folder: Path, stem: str, max_shard_size: int | str) -> None:
    from huggingface_hub import save_torch_state_dict

    on_cpu = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    pattern = stem + "{suffix}.safetensors"
    save_torch_state_dict(
        on_cpu, folder, filename_pattern=pattern, max_shard_size=max_shard_size, metadata={"format": "pt"}
    )


def _plain(model: Any) -> dict[str, Tensor]:
    """Return the float parameters and buffers. Of those that are tied, the source's name is kept."""
    modules = model.named_modules(remove_duplicate=False)
    ours = {path for path, module in modules if isinstance(module, PackedWeight | InputQuantizer)}
    state = {
        key: one
        for key, one in model.state_dict(keep_vars=True).items()
        if key.rpartition(".")[0] not in ours
    }
    tied = {key for key, source in own_layout.ties_of(model).items() if state.get(source) is state.get(key)}
    seen: set[int] = set()
    plain = {}
    for key, tensor in state.items():
        if key not in tied:
            plain[key] = tensor.clone() if id(tensor) in seen else tensor
            seen.add(id(tensor))
    return plain
