"""Turns the user's texts, files or batches into the batches that a model takes."""

from __future__ import annotations

import inspect
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_quant.checkpoints.preprocessors import find_tokenizer
from trt_quant.checkpoints.sources import is_causal_model
from trt_quant.data import media
from trt_quant.data.example_inputs import (
    HOW_TO_WRITE,
    inputs_for,
    longest_sequence,
    random_tensor,
    read_tensors,
)
from trt_quant.data.files import Folder, TensorFile, open_data, read_texts, text_of
from trt_quant.data.running import FloatProducts, blaming
from trt_quant.errors import TrtQuantError, TrtQuantWarning
from trt_quant.signature.ranges import Range
from trt_quant.signature.shapes import Shapes

_TOKENS_IN_A_BATCH = 512


_KINDS = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}
_OPTIONAL = ("attention_mask", "token_type_ids", "pixel_mask")
_DECODED_TOKENS = 32
_SENTENCES = (
    "The night train reached the coast an hour late, and the last bus had already gone.",
    "Why does ice float? Water expands as it freezes, so ice is lighter than the water around it.",
    "Dear Ms Okafor, thank you for your letter of 14 March. We will refund the $86.50 within ten days.",
    "def mean(values):\n    return sum(values) / len(values)",
    "Fry the onions until they are soft, add two cups of rice, and let it simmer for 20 minutes.",
    '"I never said that it was easy," she replied, "only that it could be done."',
    "Parliament passed the law in 1911, after a long dispute over who should pay for the new schools.",
    "If a tank holds 240 litres and loses 15 each hour, it is empty after 16 hours.",
)


@dataclass(frozen=True)
class Fit:
    """The sizes that a batch may have. `names` are the inputs that an engine takes, if it is for one."""

    rows: Range = Range(1, 8, 8)  # noqa: RUF009
    length: Range = Range(1, 512, 512)  # noqa: RUF009
    names: tuple[str, ...] | None = None


def text_batches(model: Any, tokenizer: Any, texts: Iterable[str], fit: Fit) -> Iterator[dict[str, Tensor]]:
    """Yield a causal model's texts as one stream in windows, and any other's as one padded row each."""
    longest = min(fit.length.max, longest_sequence(model) or fit.length.max)
    accepted = inspect.signature(model.forward).parameters
    if is_causal_model(model):
        rows = min(max(_TOKENS_IN_A_BATCH // longest, fit.rows.min), fit.rows.max)
        windows = (one for one in _windows(tokenizer, texts, longest) if len(one) >= fit.length.min)
        for _, equal in itertools.groupby(windows, len):
            for ids in map(torch.tensor, _in_groups(equal, rows)):
                yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return
    can_pad = tokenizer.pad_token is not None and "attention_mask" in (fit.names or accepted)
    for group in _in_groups(texts, fit.rows.max if can_pad else 1):
        encoded = tokenizer(group, truncation=True, max_length=longest, return_attention_mask=True)
        if can_pad:
            length = max(fit.length.min, *map(len, encoded["input_ids"]))
            encoded = tokenizer.pad(encoded, padding="max_length", max_length=length)
        batch = {name: torch.tensor(values) for name, values in encoded.items() if name in accepted}
        if "token_type_ids" in (fit.names or ()):
            batch.setdefault("token_type_ids", torch.zeros_like(batch["input_ids"]))
        yield batch


def _windows(tokenizer: Any, texts: Iterable[str], length: int) -> Iterator[list[int]]:
    """Join the texts with line breaks, and cut their tokens so that nothing is padded."""
    begins = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    start = [tokenizer.bos_token_id] if begins and length > 1 else []
    step, pending = length - len(start), []
    for index, text in enumerate(texts):
        pending += tokenizer("\n" * bool(index) + text, add_special_tokens=False).input_ids
        whole = len(pending) - len(pending) % step
        yield from (start + pending[offset : offset + step] for offset in range(0, whole, step))
        pending = pending[whole:]
    if pending:
        yield start + pending


def _in_groups(items: Iterable[Any], count: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, count)):
        yield group


def batches_for(model: Any, data: Any, tokenizer: Any, fit: Fit) -> Iterable[Any]:
    """Return the batches for a path, texts, one batch or several. Files are prepared as they are needed."""
    data = open_data(data) if isinstance(data, os.PathLike) else data
    kind = _KINDS.get(getattr(model, "main_input_name", ""))
    if isinstance(data, Tensor | Mapping):
        return [data]
    if isinstance(data, TensorFile):
        return _fitting(_split(model, data, fit), fit)
    if isinstance(data, Folder) and kind != "text":
        if kind is None:
            raise _unfit(model, "takes neither text, images nor audio alone")
        files = data.of_kind(kind)
        found = (
            media.image_batches(model, files, fit.rows.max)
            if kind == "images"
            else media.audio_batches(model, files)
        )
        return _fitting(_with_decoder_inputs(model, found), fit)
    if isinstance(data, Folder):
        data = (text for file in data.of_kind("text") for text in read_texts(file))
    items = iter(data)
    first = list(itertools.islice(items, 1))
    if not first or not _is_text(first[0]):
        return itertools.chain(first, items)
    if kind != "text":
        raise _unfit(model, f"takes {kind}, not text" if kind else "is no text model of transformers")
    if (tokenizer := find_tokenizer(model) if tokenizer is None else tokenizer) is None:
        raise _unfit(model, "has no tokenizer, so it can't take text")
    found = text_batches(model, tokenizer, _texts(itertools.chain(first, items)), fit)
    return _fitting(_with_decoder_inputs(model, found), fit)


def stand_in_batches(model: Any, tokenizer: Any, shapes: Shapes) -> Iterable[Any]:
    """Return batches for a search that has no data: built-in sentences, or else random inputs."""
    if not hasattr(model, "main_input_name"):
        raise TrtQuantError("'auto' needs data to measure on", remedy="Pass a list of batches.")
    if model.main_input_name == "input_ids" and (tokenizer := tokenizer or find_tokenizer(model)) is not None:
        return batches_for(model, _SENTENCES, tokenizer, Fit())
    warnings.warn(
        "the formats are chosen on random inputs, so the budget may not hold on real ones. Give real inputs "
        "as data (--calibration).",
        TrtQuantWarning,
        stacklevel=2,
    )
    generator, vocabulary = torch.Generator().manual_seed(0), getattr(model.config, "vocab_size", 2)
    specs = inputs_for(model, shapes).kwarg_inputs or {}
    return [{name: random_tensor(name, spec, vocabulary, generator) for name, spec in specs.items()}]


def _is_text(item: Any) -> bool:
    """Whether it is a text, or what a dataset or a `DataLoader` of texts yields."""
    if isinstance(item, Mapping):
        return not any(isinstance(value, Tensor) and value.dim() > 1 for value in item.values()) and any(
            _is_text(value) for value in item.values()
        )
    is_several = isinstance(item, list | tuple) and bool(item)
    return isinstance(item, str) or (is_several and all(isinstance(one, str) for one in item))


def _texts(items: Iterable[Any]) -> Iterator[str]:
    for index, item in enumerate(items):
        if isinstance(item, Mapping) and isinstance(item.get("text"), list):
            item = item["text"]
        try:
            texts = list(map(text_of, item if isinstance(item, list | tuple) else [item]))
        except TrtQuantError as error:
            raise TrtQuantError(error.cause, where=f"text {index}", remedy="Pass a list of texts.") from None
        yield from (text for text in texts if text.strip())


def _split(model: Any, file: TensorFile, fit: Fit) -> list[dict[str, Tensor]]:
    """Read the file, and cut it into batches if its tensors have their first size in common."""
    where, wanted = str(file.path), "the model's inputs, by name"
    tensors = read_tensors(where, wanted)
    accepted = inspect.signature(model.forward).parameters
    if unknown := sorted(tensors.keys() - accepted.keys() - {"label", "labels"}):
        cause = f"{type(model).__name__} has no input {unknown[0]!r}"
        raise TrtQuantError(cause, where=where, remedy=f"Name the tensors among {', '.join(accepted)}.")
    if not tensors or not all(tensor.numel() for tensor in tensors.values()):
        raise TrtQuantError("it holds no values", where=where, remedy=HOW_TO_WRITE.format(wanted))
    if len({tensor.shape[:1] for tensor in tensors.values()}) > 1 or not next(iter(tensors.values())).dim():
        return [tensors]
    parts = zip(*(tensor.split(fit.rows.max) for tensor in tensors.values()), strict=True)
    return [dict(zip(tensors, part, strict=True)) for part in parts]


def _with_decoder_inputs(model: Any, batches: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Give an encoder-decoder's decoder what the model itself answers, which is what it will see in use."""
    accepted = inspect.signature(model.forward).parameters
    for index, batch in enumerate(batches):
        if "decoder_input_ids" in accepted and model.can_generate():
            inputs = {
                name: one.to(model.device, model.dtype if one.is_floating_point() else None)
                for name, one in batch.items()
            }
            limit = min(_DECODED_TOKENS, (longest_sequence(model) or 2 * _DECODED_TOKENS) // 2)
            with blaming(index), FloatProducts():
                answer = model.generate(
                    **inputs, max_new_tokens=limit, do_sample=False, num_beams=1, return_dict_in_generate=True
                )
            batch["decoder_input_ids"] = answer["sequences"].cpu()
        elif "decoder_input_ids" in accepted:
            batch["decoder_input_ids"] = batch.get("input_ids", torch.zeros(1, 1, dtype=torch.int64))
        yield batch


def _fitting(batches: Iterable[dict[str, Tensor]], fit: Fit) -> Iterator[dict[str, Tensor]]:
    """Leave out the inputs that an engine lacks, and a last batch that is smaller than it takes."""
    is_empty = True
    for batch in batches:
        if (rows := max((len(one) for one in batch.values() if one.dim()), default=1)) < fit.rows.min:
            message = f"{rows} samples are left out, since the engine takes at least {fit.rows.min} at once."
            warnings.warn(message, TrtQuantWarning, stacklevel=2)
            continue
        is_empty = False
        yield {
            name: one for name, one in batch.items() if name in (fit.names or batch) or name not in _OPTIONAL
        }
    if is_empty:
        least = f"{fit.rows.min} x {fit.length.min}" if fit.length.min > 1 else fit.rows.min
        cause = "the data is empty" if least == 1 else f"the data does not fill one batch of {least}"
        raise TrtQuantError(cause, remedy="Pass more of it.")


def _unfit(model: Any, cause: str) -> TrtQuantError:
    remedy = "Pass data of its own kind, batches of tensors, or a .safetensors file of its inputs."
    return TrtQuantError(f"it {cause}", where=type(model).__name__, remedy=remedy)
