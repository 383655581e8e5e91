"""The tokenizer, as two attachments. It is rebuilt in memory: a saved engine names no file and no class."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_quant.checkpoints.folder import first_line
from trt_quant.errors import TrtQuantWarning
from trt_quant.generation.description import damaged

if TYPE_CHECKING:
    from trt_quant.runtime.compiled import CompiledModule

TOKENIZER = "tokenizer.json"

_SETTINGS = "tokenizer_settings.json"
_KEPT = (
    *(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    "chat_template",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)
_VOCABULARIES = (TOKENIZER, "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken")
_TRIAL = " Two  ships sailed at 6:45, didn't they?\n\tÉ vero: 海 🚢"


def find_tokenizer(model: Any) -> Any:
    """The one beside the model's weights, if there is any. Nothing is downloaded."""
    from transformers import AutoTokenizer

    folder = _folder_of(str(getattr(model.config, "name_or_path", "")))
    # For a folder without one, transformers makes up a tokenizer that knows no words.
    if folder is None or not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    try:
        return AutoTokenizer.from_pretrained(
            folder, config=model.config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # Each tokenizer's library has its own errors.
        _warn(f"{folder}: its tokenizer can't be loaded ({first_line(error)})")
        return None


def pack_tokenizer(tokenizer: Any) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    if hasattr(tokenizer, "backend_tokenizer"):
        settings = {name: getattr(tokenizer, name, None) for name in _KEPT}
        packed = {
            TOKENIZER: tokenizer.backend_tokenizer.to_str().encode(),
            _SETTINGS: json.dumps(settings, default=str).encode(),
        }
        if _rebuild(packed)(_TRIAL).input_ids == tokenizer(_TRIAL).input_ids:
            return packed
    _warn(f"a {type(tokenizer).__name__} needs Python code of its own, so it can't be saved")
    return {}


def unpack_tokenizer(compiled: CompiledModule) -> Any:
    if TOKENIZER not in compiled._attachments:
        return None
    try:
        return _rebuild(compiled._attachments)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise damaged(compiled, TOKENIZER) from error


def _rebuild(attachments: dict[str, bytes]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_buffer(attachments[TOKENIZER])
    backend.no_padding()
    backend.no_truncation()
    settings = json.loads(attachments[_SETTINGS])
    kept = {name: settings[name] for name in _KEPT if settings.get(name) is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **kept)


def _folder_of(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return Path(name)
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # No Hub name either.
        return None
    return Path(config).parent if isinstance(config, str) else None


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}. The model will take token ids only.", TrtQuantWarning, stacklevel=2)
