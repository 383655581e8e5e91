"""Reads how a sentence-transformers checkpoint prepares its texts, and keeps that in a compiled file.

That library is no dependency of ours, so each key is either understood here or reported.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from transformers.tokenization_utils_base import LARGE_INTEGER

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.folder import MODULES, SENTENCE_OPTIONS, SENTENCE_SETTINGS

ATTACHMENT = "sentences.json"

# In these tables a key has the values that we understand, or a table of its own keys, or `...` for any value.
_SIDES = ("left", "right")
_SIZES = {
    "max_length": ...,
    "truncation": (True, False, "longest_first", "only_first", "do_not_truncate"),
    "padding": (True, False, "longest", "do_not_pad"),
}
_CALL = {**_SIZES, "add_special_tokens": (True, False), "padding_side": _SIDES, "return_tensors": ("pt",)}
_LOADING = {"trust_remote_code": ...}
_TOKENIZER = {**_LOADING, "model_max_length": ..., "truncation_side": _SIDES, "padding_side": _SIDES}
_FORWARD = {"method": ("forward",), "method_output_name": ("last_hidden_state", ["last_hidden_state"])}
_MEDIA = dict.fromkeys(("image", "audio", "video"), ...)
_MODULE = {
    "max_seq_length": ...,
    "do_lower_case": ...,
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": {
        "text": _FORWARD,
        "message": {**_FORWARD, "format": ("flat", "structured")},
        **_MEDIA,
    },
    "processing_kwargs": {"text": _CALL, "common": _CALL, "chat_template": ..., **_MEDIA},
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _TOKENIZER),
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), _LOADING),
    # These don't change what a plain `encode` returns.
    **dict.fromkeys(("unpad_inputs", "query_length", "document_length", "query_expansion"), ...),
}
_OPTIONS = {
    "model_type": ("SentenceTransformer",),
    **dict.fromkeys(("prompts", "default_prompt_name", "truncate_dim"), ...),
    **dict.fromkeys(("__version__", "requirements", "similarity_fn_name"), ...),
}
# What `apply_chat_template` does not pass on to the template.
_TEMPLATE_CALL = {
    **_SIZES,
    "restore_suffix": (True, False),
    "return_tensors": ("pt",),
    "tokenizer_kwargs": {},
    **dict.fromkeys(("tokenize", "return_dict"), (True,)),
    **dict.fromkeys(("sanitize_control_tokens", "return_assistant_tokens_mask"), (False,)),
}


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    """`docs/file-format.md` describes the fields. With the defaults, a text is only tokenized."""

    prompt: str = ""
    lower_case: bool = False
    max_length: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool = True
    message_format: str | None = None
    template_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    restores_suffix: bool = False
    skipped_tokens: int = 0
    normalizes: bool = False
    ignored: list[str] = dataclasses.field(default_factory=list)

    def pack(self) -> dict[str, bytes]:
        return {ATTACHMENT: json.dumps(dataclasses.asdict(self)).encode()}

    @classmethod
    def unpack(cls, attachments: Mapping[str, bytes]) -> SentenceSettings:
        saved = json.loads(attachments[ATTACHMENT])
        fields = {field.name for field in dataclasses.fields(cls)}
        settings = cls(**{name: saved[name] for name in fields & saved.keys()})
        # A later release may apply more.
        return dataclasses.replace(settings, ignored=[*settings.ignored, *sorted(saved.keys() - fields)])

    def warning(self) -> str:
        return (
            f"/v1/embeddings does not apply the checkpoint's {', '.join(self.ignored)}, so its vectors may "
            "differ from those of SentenceTransformer.encode."
        )


def read_settings(folder: Path, config: Any, tokenizer: Any) -> SentenceSettings:
    """Return all but the fields that describe the pooling. `config` is the model's."""
    first = Settings.read_list_if_present(folder, MODULES)[0]
    module, options = _module_config(folder, first), _read_or_empty(folder, SENTENCE_OPTIONS)
    loading = module.child("tokenizer_args" if "tokenizer_args" in module.values else "processor_kwargs")
    text, common, chat = map(module.child("processing_kwargs").child, ("text", "common", "chat_template"))
    message = module.child("modality_config").child("message")

    def argument(key: str) -> Settings:
        """Return the section whose value counts."""
        order = (chat, text, common) if message else (common, text)
        return next((one for one in order if key in one.values), text)

    length = argument("max_length").size("max_length", None) or _length(loading, module, config, tokenizer)
    truncates = argument("truncation").values.get("truncation") not in (False, "do_not_truncate")
    kind = first.get("type", str)
    return SentenceSettings(
        prompt=options.child("prompts").get(options.get("default_prompt_name", str, ""), str, ""),
        lower_case=module.get("do_lower_case", bool, False),
        max_length=length if truncates and length <= LARGE_INTEGER else None,
        truncation_side=loading.get("truncation_side", str, None),
        add_special_tokens=not message
        and argument("add_special_tokens").get("add_special_tokens", bool, True),
        message_format=message.get("format", str, "flat") if message else None,
        template_arguments={key: one for key, one in chat.values.items() if key not in _TEMPLATE_CALL},
        restores_suffix=bool(message) and chat.get("restore_suffix", bool, True),
        ignored=[
            *[kind] * (not (kind.startswith("sentence_transformers.") and kind.endswith(".Transformer"))),
            *[f"{message.prefix}format"] * (bool(message) and message.values.get("format") is None),
            *_not_understood(module, _MODULE),
            *_not_understood(chat, dict.fromkeys(chat.values, ...) | _TEMPLATE_CALL),
            *_not_understood(options, _OPTIONS),
        ],
    )


def _module_config(folder: Path, entry: Settings) -> Settings:
    own = PureWindowsPath(entry.get("path", str, "")).as_posix()
    # Early versions named the file after the architecture.
    names = ["sentence_bert_config.json", *sorted(path.name for path in folder.glob(SENTENCE_SETTINGS[1]))]
    found = [_read_or_empty(folder, f"{own}/{name}") for name in names]
    return next(filter(None, found), found[0])


def _read_or_empty(folder: Path, name: str) -> Settings:
    return Settings.read_if_present(folder, name) or Settings(folder / name, {})


def _length(loading: Settings, module: Settings, config: Any, tokenizer: Any) -> int:
    if named := loading.size("model_max_length", None) or module.size("max_seq_length", None):
        return named
    positions = getattr(config, "max_position_embeddings", None) or -1
    return int(min(tokenizer.model_max_length, positions) if positions > 0 else tokenizer.model_max_length)


def _not_understood(settings: Settings, table: Mapping[str, Any]) -> list[str]:
    found = []
    for key, value in settings.values.items():
        known = table.get(key, ())
        if isinstance(known, dict):
            found += _not_understood(settings.child(key), known)
        elif known is not ... and value not in (None, {}, [], *known):
            found.append(settings.prefix + key)
    return found
