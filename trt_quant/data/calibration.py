"""Turns the user's texts, files or batches into the batches that a model takes."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.checkpoints.preprocessors import find_tokenizer
from trt_quant.common.faults import users_items
from trt_quant.common.quiet import warn
from trt_quant.data import image_prompts, media
from trt_quant.data.example_inputs import (
    HOW_TO_WRITE,
    inputs_for,
    longest_sequence,
    random_tensor,
    read_tensors,
)
from trt_quant.data.files import Folder, TensorFile, open_data, read_texts
from trt_quant.data.records import holds_text, is_chat, texts_of
from trt_quant.data.running import FloatProducts, blaming
from trt_quant.data.text import BatchLimits, text_batches
from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import Shapes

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


def batches_for(model: Any, data: Any, tokenizer: Any, limits: BatchLimits) -> Iterable[Any]:
    """Return the batches for a path, texts, images, one batch or several, prepared as they are needed.

    For a model that takes texts with images, `tokenizer` may be its whole processor.
    """
    data = open_data(data) if isinstance(data, os.PathLike) else data
    kind = media.KINDS.get(getattr(model, "main_input_name", ""))
    if isinstance(data, Tensor | Mapping):
        return [data]
    if isinstance(data, TensorFile):
        return _within_limits(_split(model, data, limits), limits)
    sees = image_prompts.takes_images(model)
    if isinstance(data, Folder) and sees and data.has_kind("images") and data.text_field is None:
        if data.has_kind("text"):
            warn(
                f"{data.path}: it holds images, so its text files are left out. To use those instead, pass "
                "one of them, or a folder without images."
            )
        return image_prompts.image_batches(model, data.of_kind("images"), tokenizer)
    if isinstance(data, Folder) and kind != "text":
        if kind is None:
            raise _wrong_kind(model, "takes neither text, images nor audio alone")
        files = data.of_kind(kind)
        found = (
            media.image_batches(model, files, limits.rows.max)
            if kind == "images"
            else media.audio_batches(model, files)
        )
        return _within_limits(_with_decoder_inputs(model, found), limits)
    if isinstance(data, Folder):
        field = data.text_field
        data = (text for file in data.of_kind("text") for text in read_texts(file, field))
    items = users_items(data)
    first = list(itertools.islice(items, 1))
    # A list of conversations may start with one that has no image.
    is_of_chats = sees and isinstance(data, list | tuple) and all(map(image_prompts.conversation_in, data))
    if sees and any(map(image_prompts.shows_images, data if is_of_chats else first)):
        return image_prompts.image_batches(model, itertools.chain(first, items), tokenizer)
    if first and media.image_in(first[0]) is not None:
        if kind != "images":
            cause = f"takes {kind}, not images" if kind else "has no processor of transformers for PIL images"
            raise _wrong_kind(model, cause)
        found = media.image_batches(model, itertools.chain(first, items), limits.rows.max)
        return _within_limits(_with_decoder_inputs(model, found), limits)
    if not first or not _is_text(first[0], kind):
        return itertools.chain(first, items)
    if kind != "text":
        raise _wrong_kind(model, f"takes {kind}, not text" if kind else "is no text model of transformers")
    tokenizer = tokenizer.tokenizer if image_prompts.is_whole(tokenizer) else tokenizer
    if (tokenizer := find_tokenizer(model) if tokenizer is None else tokenizer) is None:
        raise _wrong_kind(model, "has no tokenizer, so it can't take text")
    if isinstance(first[0], tuple | list) and len(first[0]) == 2 and model.config.num_labels == 1:
        warn('each item is read as two texts. For a pair, pass {"text": query, "text_pair": passage}.')
    found = text_batches(model, tokenizer, _texts(itertools.chain(first, items), None), limits)
    return _within_limits(_with_decoder_inputs(model, found), limits)


def with_text_field(data: Any, field: str | None) -> Any:
    """Return the data, with the texts in the field that the user names in place of its records."""
    if field is None:
        return data
    if not isinstance(field, str):
        raise TrtQuantError(f"`text_field` is {field!r:.40}", remedy="Pass the name of a field.")
    if isinstance(data, os.PathLike):
        return open_data(data, field)
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        remedy = "Pass a list of records or a pathlib.Path of a file, or leave it out."
        raise TrtQuantError(f"`text_field` applies to records, and the data is {data!r:.40}", remedy=remedy)
    return _texts([data] if isinstance(data, Mapping) else users_items(data), field)


def stand_in_batches(model: Any, tokenizer: Any, shapes: Shapes) -> Iterable[Any]:
    """Return batches for a search that has no data: built-in sentences, or else random inputs."""
    if not hasattr(model, "main_input_name"):
        raise TrtQuantError("'auto' needs data to measure on", remedy="Pass a list of batches.")
    if model.main_input_name == "input_ids" and (tokenizer := tokenizer or find_tokenizer(model)) is not None:
        return batches_for(model, _SENTENCES, tokenizer, BatchLimits())
    warn(
        "the formats are chosen on random inputs, so the budget may not hold on real ones. Give real inputs "
        "as data (--calibration)."
    )
    generator, vocabulary = torch.Generator().manual_seed(0), getattr(model.config, "vocab_size", 2)
    specs = inputs_for(model, shapes).kwargs
    return [{name: random_tensor(name, spec, vocabulary, generator) for name, spec in specs.items()}]


def _is_text(item: Any, kind: str | None) -> bool:
    """Whether it is a text, or what a dataset or a `DataLoader` of texts yields."""
    if isinstance(item, Mapping):
        # A text model's records may hold labels. Any other model's tensors are its inputs.
        ranks = [one.dim() for one in pytree.tree_leaves(dict(item)) if isinstance(one, Tensor)]
        return holds_text(item) and not any(rank > 1 or kind != "text" for rank in ranks)
    is_several = isinstance(item, list | tuple) and bool(item)
    return (
        isinstance(item, str) or is_chat(item) or (is_several and all(isinstance(one, str) for one in item))
    )


def _texts(items: Iterable[Any], field: str | None) -> Iterator[str]:
    for index, item in enumerate(items):
        if field is None and isinstance(item, Mapping) and isinstance(item.get("text"), list):
            item = item["text"]
        records = item if isinstance(item, list | tuple) and not is_chat(item) else [item]
        try:
            texts = [text for record in records for text in texts_of(record, field)]
        except TrtQuantError as error:
            remedy = error.remedy or "Pass a list of texts."
            raise TrtQuantError(error.cause, where=f"text {index}", remedy=remedy) from None
        yield from (text for text in texts if text.strip())


def _split(model: Any, file: TensorFile, limits: BatchLimits) -> list[dict[str, Tensor]]:
    """Read the file, and split it into batches if its tensors share their first dimension."""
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
    parts = zip(*(tensor.split(limits.rows.max) for tensor in tensors.values()), strict=True)
    return [dict(zip(tensors, part, strict=True)) for part in parts]


def _with_decoder_inputs(model: Any, batches: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Add the model's own greedy output as decoder input, since that is what the decoder sees in use."""
    accepted = inspect.signature(model.forward).parameters
    for index, batch in enumerate(batches):
        if "decoder_input_ids" in accepted and model.can_generate():
            inputs = {
                name: one.to(model.device, model.dtype if one.is_floating_point() else None)
                for name, one in batch.items()
            }
            positions = longest_sequence(model) or getattr(model.config, "max_target_positions", None)
            limit = min(_DECODED_TOKENS, (positions or 2 * _DECODED_TOKENS) // 2)
            with blaming(index), FloatProducts():
                answer = model.generate(
                    **inputs, max_new_tokens=limit, do_sample=False, num_beams=1, return_dict_in_generate=True
                )
            batch["decoder_input_ids"] = answer["sequences"].cpu()
        elif "decoder_input_ids" in accepted:
            batch["decoder_input_ids"] = batch.get("input_ids", torch.zeros(1, 1, dtype=torch.int64))
        yield batch


def _within_limits(batches: Iterable[dict[str, Tensor]], limits: BatchLimits) -> Iterator[dict[str, Tensor]]:
    """Leave out the inputs that an engine lacks, and a last batch that is smaller than it takes."""
    is_empty = True
    for batch in batches:
        if (rows := max((len(one) for one in batch.values() if one.dim()), default=1)) < limits.rows.min:
            warn(f"{rows} samples are left out, since the engine takes at least {limits.rows.min} at once.")
            continue
        is_empty = False
        yield {
            name: one
            for name, one in batch.items()
            if name in (limits.names or batch) or name not in _OPTIONAL
        }
    if is_empty:
        least = f"{limits.rows.min} x {limits.length.min}" if limits.length.min > 1 else limits.rows.min
        cause = "the data is empty" if least == 1 else f"the data does not fill one batch of {least}"
        raise TrtQuantError(cause, remedy="Pass more of it.")


def _wrong_kind(model: Any, cause: str) -> TrtQuantError:
    remedy = "Pass data of its own kind, batches of tensors, or a .safetensors file of its inputs."
    return TrtQuantError(f"it {cause}", where=type(model).__name__, remedy=remedy)
