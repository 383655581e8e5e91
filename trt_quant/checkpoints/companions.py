"""The files beside a checkpoint's weights: generation config, tokenizer, processor, sentence modules."""

from __future__ import annotations

import filecmp
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trt_quant.checkpoints.folder import CONFIG, MODULES, SENTENCE_SETTINGS
from trt_quant.checkpoints.preprocessors import VOCABULARIES, find_tokenizer, source_folder
from trt_quant.checkpoints.skeleton import has_task_head
from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged
from trt_quant.errors import TrtQuantError

_TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer reads these if they are there, so those of an old one must not stay beside a new one.
_TOKENIZER_EXTRAS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_TOKENIZER = (_TOKENIZER_CONFIG, "merges.txt", "tekken.json", *VOCABULARIES, *_TOKENIZER_EXTRAS)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json", "*_tokenizer/*")
_EXTRAS = {_TOKENIZER_CONFIG: _TOKENIZER_EXTRAS, MODULES: SENTENCE_SETTINGS}


def files_to_copy(model: Any, folder: Path) -> dict[Path, Path]:
    """Return the source's files that belong in the model's checkpoint, by their paths within it.

    They are copied as they are, since loading and saving them would drop some settings. The source's other
    files stay behind: they may be private, and a checkpoint is often uploaded.
    """
    source = source_folder(model)
    files = _sentence_files(model, source, folder)
    if source is None:
        return {}
    vocabularies = getattr(find_tokenizer(model), "vocab_files_names", {}).values()
    for patterns, mark in (((*_TOKENIZER, *vocabularies), _TOKENIZER_CONFIG), (_PROCESSOR, _PROCESSOR[0])):
        # With no checkpoint there, it is the user who has just saved one, perhaps with changes.
        if ((folder / CONFIG).exists() and not _was_edited(folder, source, patterns, model)) or not any(
            folder.glob(mark)
        ):
            files += _matching(source, patterns)
    return {file.relative_to(source): file for file in files}


def _was_edited(folder: Path, source: Path, patterns: Iterable[str], model: Any) -> bool:
    """Whether the folder has a quantized checkpoint of this architecture, with other such files. It warns."""
    try:
        old = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        return False
    own = model.config.to_dict()
    if "quantization_config" not in old or any(
        old.get(key) != own.get(key) for key in ("model_type", "vocab_size")
    ):
        return False
    files = {path: source / path.relative_to(folder) for path in _matching(folder, patterns)}
    edited = [
        path.name for path, its in files.items() if not its.exists() or not filecmp.cmp(path, its, False)
    ]
    if edited:
        warn(f"{folder} keeps its own {abridged(edited)}. Remove them first to get those of {source}.")
    return bool(edited)


def write_companions(model: Any, files: dict[Path, Path], folder: Path) -> None:
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def superseded_files(old: Path, new: Path) -> list[Path]:
    """Return the old checkpoint's optional files that would be mixed with the new one's."""
    patterns = [one for mark, extras in _EXTRAS.items() if (new / mark).exists() for one in extras]
    return _matching(old, patterns) if (old / CONFIG).exists() else []


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _sentence_files(model: Any, source: Path | None, folder: Path) -> list[Path]:
    from trt_quant.checkpoints.sentences import SentenceModules, was_read_with_modules

    if was_read_with_modules(model) and source is not None and (source / MODULES).exists():
        return SentenceModules(source).files()
    if hasattr(model, "sentence_head"):
        raise TrtQuantError(
            f"its pooling is saved by copying the source's {MODULES}, which is gone",
            where=model.config.name_or_path,
            remedy="Restore that folder, or save the module with torch.save.",
        )
    if has_task_head(type(model).__name__) and SentenceModules(folder):
        cause = f"this would make readers leave out the head of {type(model).__name__}"
        raise TrtQuantError(cause, where=str(folder / MODULES), remedy="Give another folder.")
    if (folder / MODULES).exists():
        warn(f"{folder / MODULES} stays, so readers will add its pooling to this model.")
    return []
