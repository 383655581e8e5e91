"""Finds the tokenizer or processor that was saved beside a model's weights."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trt_quant.checkpoints import timm_models
from trt_quant.common.quiet import warn
from trt_quant.common.text import encoding_of, first_line
from trt_quant.errors import TrtQuantError

VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken")
_TEXT_FILES = ("[!.]*.json", "merges.txt", "vocab.txt", "*.jinja", "additional_chat_templates/*.jinja")

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_tokenizer(model: Any) -> Any:
    """Load the tokenizer from the model's folder, or return None. Nothing is downloaded."""
    from transformers import AutoTokenizer

    folder = folder_of(str(getattr(model.config, "name_or_path", "")))
    # For a folder without one, transformers makes up a tokenizer that knows no words.
    if folder is None or not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        return None
    try:
        with _in_plain_utf8(folder) as readable:
            tokenizer = AutoTokenizer.from_pretrained(
                readable, config=model.config, trust_remote_code=False, local_files_only=True
            )
        tokenizer("a")  # Some bad settings show only when it is used.
    except Exception as error:  # Each tokenizer's library has its own errors.
        cause = f"{folder}: its tokenizer can't be loaded ({first_line(error)})"
        warn(f"{cause}. The model will take token ids only.")
        return None
    return tokenizer


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a copy of its tokenizer without the byte order marks that transformers refuses."""
    files = [path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()]
    encodings = {path: _encoding_of_file(path) for path in files}
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in (path for pattern in VOCABULARIES for path in folder.glob(pattern)):
            shutil.copyfile(path, Path(copy, path.name))
        for path, encoding in encodings.items():
            target = Path(copy, path.relative_to(folder))
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(path.read_bytes().decode(encoding, "replace").encode())
        yield Path(copy)


def _encoding_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return encoding_of(file.read(4))


def folder_of(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return Path(name)
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # No Hub name either.
        return None
    return Path(config).parent if isinstance(config, str) else None


def source_folder(model: Any) -> Path | None:
    """Return the folder that a model of transformers was loaded from, if it is still there."""
    return folder_of(str(getattr(model.config, "name_or_path", "")))


def has_processor(model: Any) -> bool:
    if (folder := source_folder(model)) is None:
        return False
    # timm describes its preprocessing in the model's config.
    is_timm = getattr(model.config, "model_type", None) == timm_models.MODEL_TYPE
    return is_timm or any((folder / name).exists() for name in PROCESSOR_FILES)


def load_processor(model: Any, auto_class: str) -> Any:
    import transformers

    remedy = "Save the processor beside the weights, or pass a .safetensors file of the model's inputs."
    folder = source_folder(model)
    if not has_processor(model):
        where = str(folder or type(model).__name__)
        raise TrtQuantError(f"it has no {PROCESSOR_FILES[0]}", where=where, remedy=remedy)
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # Each processor has its own errors.
        cause = f"its processor can't be loaded ({first_line(error)})"
        raise TrtQuantError(cause, where=str(folder), remedy=remedy) from error
