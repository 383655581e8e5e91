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
_KEPT = (
    *(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    "chat_template",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)
_TRIAL = " Two  ships sailed at 6:45, didn't they?\n\tÉ vero: 海 🚢"

_PROCESSOR = "processor.json"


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
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_buffer(attachments[TOKENIZER])
    backend.no_padding()
    backend.no_truncation()
    settings = json.loads(attachments[_SETTINGS])
    kept = {name: settings[name] for name in _KEPT if settings.get(name) is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **kept)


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
