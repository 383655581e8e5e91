"""Stores a tokenizer and an audio or image processor in the compiled file, and rebuilds them from it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trt_quant.common.files import as_path
from trt_quant.common.quiet import warn
from trt_quant.common.text import first_line
from trt_quant.data.media import read_audio
from trt_quant.errors import TrtQuantError
from trt_quant.runtime.artifact import Artifact

TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_settings.json"
_EXTRA, _NAMED = "extra_special_tokens", "named_special_tokens"
# These say where a tokenizer came from, and not what it does.
_ORIGIN = {"name_or_path", "init_inputs", "init_kwargs", "files_loaded", "deprecation_warnings"}
_TRIAL = " Two  ships sailed at 6:45, didn't they?\n\tÉ vero: 海 🚢"

_PROCESSOR = "processor.json"


def pack_tokenizer(tokenizer: Any, model: Any = None) -> dict[str, bytes]:
    """With the `model` that generates, a tokenizer with no response template gets that of its kind."""
    if tokenizer is None:
        return {}
    if hasattr(tokenizer, "backend_tokenizer"):
        settings = {name: getattr(tokenizer, name, None) for name in sorted(_setting_names())}
        if model is not None and settings.get("response_template") is None:
            settings["response_template"] = _usual_response_template(tokenizer, model)
        named = tokenizer.special_tokens_map
        # Earlier releases read the standard tokens from keys of their own.
        settings |= {name: named.pop(name, None) for name in _plain_class().SPECIAL_TOKENS_ATTRIBUTES}
        settings |= {_NAMED: named, _EXTRA: tokenizer.extra_special_tokens}
        packed = {
            TOKENIZER: tokenizer.backend_tokenizer.to_str().encode(),
            _SETTINGS: json.dumps(settings, default=str).encode(),
        }
        if _rebuild(packed)(_TRIAL).input_ids == tokenizer(_TRIAL).input_ids:
            if type(tokenizer).apply_chat_template is not _plain_class().apply_chat_template:
                warn(
                    f"a {type(tokenizer).__name__} renders chats with Python code of its own, which can't be "
                    "saved. Chats will get its template alone, so pass token ids if that differs."
                )
            return packed
    cause = f"a {type(tokenizer).__name__} needs Python code of its own, so it can't be saved"
    warn(f"{cause}. The model will take token ids only.")
    return {}


def unpack_tokenizer(artifact: Artifact) -> Any:
    if TOKENIZER not in artifact.attachments:
        return None
    try:
        return _rebuild(artifact.attachments)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise artifact.damaged(TOKENIZER) from error


def _rebuild(attachments: Mapping[str, bytes]) -> Any:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_buffer(attachments[TOKENIZER])
    backend.no_padding()
    backend.no_truncation()
    settings = {name: one for name, one in json.loads(attachments[_SETTINGS]).items() if one is not None}
    # The constructor also takes paths and names on the Hub, which a file must not be able to give it.
    kept = {name: settings[name] for name in _setting_names() & settings.keys()}
    tokenizer = _plain_class()(tokenizer_object=backend, **kept)
    # The constructor would add these to the backend, and so change how a token that is a plain word splits.
    named = {name: settings.get(name) for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    named |= settings.get(_NAMED, {})
    tokenizer.SPECIAL_TOKENS_ATTRIBUTES = list(named)
    for name, token in (named | {_EXTRA: settings.get(_EXTRA)}).items():
        setattr(tokenizer, name, token)
    return tokenizer


def _plain_class() -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast


def _setting_names() -> set[str]:
    """Ask the installed transformers which settings a tokenizer has, since its releases add some."""
    from tokenizers import Tokenizer, models

    empty = _plain_class()(tokenizer_object=Tokenizer(models.BPE()))
    return {name for name in vars(empty) if not name.startswith("_") and name.islower()} - _ORIGIN


def _usual_response_template(tokenizer: Any, model: Any) -> dict[str, Any] | None:
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:  # Older releases of transformers have none.
        return None
    return get_response_template(tokenizer, model)


def pack_processor(processor: Any) -> dict[str, bytes]:
    if processor is None:
        return {}
    described = {"class": type(processor).__name__, "settings": json.loads(processor.to_json_string())}
    return {_PROCESSOR: json.dumps(described).encode()}


def audio_features(artifact: Artifact, sounds: Sequence[Any]) -> Tensor:
    """Return the encoder's input for files, or for waveforms at the model's sampling rate."""
    processor = _unpack(artifact, "input_features")
    rate, seconds = processor.sampling_rate, processor.chunk_length
    waveforms = []
    for sound in sounds:
        is_file = isinstance(sound, str | os.PathLike)
        waveform = read_audio(as_path(sound), rate, seconds + 1) if is_file else np.asarray(sound)
        where = os.fspath(sound) if is_file else None
        if (
            waveform.ndim != 1
            or waveform.dtype.kind != "f"
            or not len(waveform)
            or not np.isfinite(waveform).all()
        ):
            raise TrtQuantError(
                "a sound is no waveform", where=where, remedy=f"Pass one channel of floats at {rate} Hz."
            )
        if len(waveform) > seconds * rate:
            raise TrtQuantError(
                f"it is longer than the model's {seconds} s", where=where, remedy="Cut it into pieces."
            )
        waveforms.append(waveform)
    return processor(waveforms, sampling_rate=rate, return_tensors="pt")["input_features"]


def pixel_values(artifact: Artifact, images: Sequence[Any], counts: list[int]) -> Sequence[Tensor]:
    """Return the vision tower's input for these images, split into groups of these sizes."""
    processor = _unpack(artifact, "pixel_values")
    try:
        return processor(images=images, return_tensors="pt")["pixel_values"].split(counts)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TrtQuantError(
            f"an image can't be prepared ({first_line(error)})", remedy="Pass files or PIL images."
        ) from error


def _unpack(artifact: Artifact, argument: str) -> Any:
    import transformers

    if _PROCESSOR not in artifact.attachments:
        raise TrtQuantError(
            "it has no processor for such input",
            where=artifact.file_name,
            remedy=f"Pass `{argument}`, or compile a checkpoint that has a preprocessor_config.json.",
        )
    try:
        described = json.loads(artifact.attachments[_PROCESSOR])
        # A file may name only transformers' own processors.
        kind = getattr(transformers, described["class"])
        if not issubclass(kind, transformers.FeatureExtractionMixin | transformers.ImageProcessingMixin):
            raise TypeError(kind)
        return kind.from_dict(described["settings"])
    except Exception as error:  # Each processor has its own errors.
        raise artifact.damaged(_PROCESSOR) from error
