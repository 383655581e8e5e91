"""Converts a caller's prompts to a model's inputs, and generated tokens back to text."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_quant.common.text import first_line
from trt_quant.data.conversations import in_the_form_of, is_conversation
from trt_quant.errors import TrtQuantError
from trt_quant.generation import preprocessors
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner

_USAGE = "Pass a text, a conversation, a list of those, or token ids of shape [batch, length]."

SPEECH_OPTIONS = ("language", "task")


def is_text(prompts: Any) -> bool:
    """Whether it is a text or a conversation, or a list of those."""
    is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
    each = prompts if is_list and not is_conversation(prompts) else [prompts]
    return all(isinstance(prompt, str) or is_conversation(prompt) for prompt in each)


def check_text(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise TrtQuantError("a prompt is not valid Unicode", remedy="Pass it as UTF-8.") from None


def encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    check_text(prompt)
    if not chat:
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        return tokenizer(prompt).input_ids or start
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}])


def encode_chat(tokenizer: Any, messages: list[dict[str, Any]], /, **variables: Any) -> list[int]:
    return tokenizer(render_chat(tokenizer, messages, **variables), add_special_tokens=False).input_ids


def render_chat(
    tokenizer: Any, messages: list[dict[str, Any]], asks: bool = True, /, **variables: Any
) -> str:
    """If it `asks`, the text opens the assistant's turn. `variables` are for the template, as `tools` is."""
    if not (tokenizer.chat_template or variables.get("chat_template")):
        raise TrtQuantError(
            "the tokenizer has no chat template", remedy="Send plain text, without `chat` (--chat)."
        )
    apply = functools.partial(tokenizer.apply_chat_template, tokenize=False, **variables)
    try:
        return apply(in_the_form_of(apply, messages), add_generation_prompt=asks)
    except Exception as error:  # A template may raise anything.
        raise TrtQuantError(
            f"the chat template fails ({first_line(error)})", remedy="Write the conversation as plain text."
        ) from error


def decode_after(tokenizer: Any, prompt: list[int], continuation: list[int]) -> str:
    """Decode a continuation after its prompt. Decoded alone, it could lose its leading space."""
    before, whole = (
        tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + continuation)
    )
    if whole.startswith(before):
        return whole[len(before) :]
    return tokenizer.decode(continuation, skip_special_tokens=True)


def as_batch(prompts: Any, mask: Any, padding: int) -> tuple[Tensor, Tensor]:
    """Return token ids and their mask from a tensor, a tokenizer's output or lists, padded on the left."""
    rows, masks = _rows_and_masks(prompts, mask)
    if not all(row[-1] for row in masks):
        raise TrtQuantError(
            "a prompt is padded on the right, so the model would continue the padding",
            remedy="Tokenize with padding_side='left'.",
        )
    width = max(map(len, rows))
    return (
        torch.tensor([[padding] * (width - len(row)) + row for row in rows]),
        torch.tensor([[0] * (width - len(row)) + row for row in masks], dtype=torch.int64),
    )


def unpadded(prompts: Any, mask: Any) -> list[list[int]]:
    """Return each prompt's unmasked tokens."""
    return [list(itertools.compress(*pair)) for pair in zip(*_rows_and_masks(prompts, mask), strict=True)]


def _rows_and_masks(prompts: Any, mask: Any) -> tuple[list[list[int]], list[list[int]]]:
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        prompts, mask = prompts["input_ids"], prompts.get("attention_mask") if mask is None else mask
    rows = _as_rows(prompts, "the prompts")
    masks = [[1] * len(row) for row in rows] if mask is None else _as_rows(mask, "`attention_mask`")
    if [*map(len, masks)] != [*map(len, rows)] or any(set(row) - {0, 1} for row in masks):
        raise TrtQuantError(
            "`attention_mask` does not fit the token ids", remedy="Pass a 0 or a 1 for each token."
        )
    if not all(any(row) for row in masks):
        raise TrtQuantError("a prompt has no tokens", remedy="Give it at least one.")
    return rows, masks


def _as_rows(given: Any, name: str) -> list[list[int]]:
    def plain(item: Any) -> Any:
        item = item.tolist() if hasattr(item, "tolist") else item
        return [*map(plain, item)] if isinstance(item, list | tuple) else item

    rows = plain(given)
    if isinstance(rows, list) and rows:
        rows = rows if all(isinstance(row, list) for row in rows) else [rows]
        if all(isinstance(item, int) and abs(item) < 2**63 for row in rows for item in row):
            return rows
    raise TrtQuantError(f"{name} can't be read from {given!r:.60}", remedy=_USAGE)


def is_one_sound(prompts: Any) -> bool:
    return isinstance(prompts, str | os.PathLike) or getattr(prompts, "ndim", None) == 1


def text_inputs(
    runner: LanguageModelRunner, rows: Sequence[Sequence[int]], padding: int
) -> dict[str, Tensor]:
    """Return the encoder's token ids and mask, padded on the right."""
    width, limit = max(map(len, rows)), runner.encoder_specs["input_ids"].max_shape[1]
    if width > limit or not all(rows):
        raise TrtQuantError(
            f"a text has {width if all(rows) else 0} tokens, but the encoder takes 1 to {limit}",
            where=runner.artifact.file_name,
            remedy="Shorten it, or compile with a larger max_length (--length).",
        )
    return {
        "input_ids": torch.tensor([[*row] + [padding] * (width - len(row)) for row in rows]),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
    }


def sound_inputs(runner: LanguageModelRunner, sounds: Sequence[Any]) -> dict[str, Tensor]:
    features = preprocessors.audio_features(runner.artifact, sounds)
    return {"input_features": features.to(runner.encoder_specs["input_features"].dtype)}


def start_token(runner: LanguageModelRunner) -> int:
    config = runner.description.generation_config
    for name in ("decoder_start_token_id", "bos_token_id"):
        if config.get(name) is not None:
            return config[name]
    raise TrtQuantError(
        "its generation config names no token for the decoder to start from",
        where=runner.artifact.file_name,
        remedy="Set model.generation_config.decoder_start_token_id, and compile it again.",
    )


def first_tokens(
    runner: LanguageModelRunner, context: EncoderOutputs, simulate: bool, options: Mapping[str, Any]
) -> Tensor:
    """Return the tokens that the decoder starts from. Whisper's name the language and the task."""
    config, rows = runner.description.generation_config, len(context.cross["cross_keys"][0])
    columns = [torch.full((rows,), start_token(runner))]
    if config.get("is_multilingual") and config.get("lang_to_id"):
        columns += [_languages(runner, context, simulate, columns[0], options.get("language"))]
        columns += [
            torch.full((rows,), _choose(config["task_to_id"], options.get("task") or "transcribe", "task"))
        ]
    elif asked := [name for name in SPEECH_OPTIONS if options.get(name) is not None]:
        raise TrtQuantError(f"this model has no `{asked[0]}` to choose", remedy="Leave it out.")
    if config.get("no_timestamps_token_id") is not None:
        columns += [torch.full((rows,), config["no_timestamps_token_id"])]
    return torch.stack(columns, 1)


def _languages(
    runner: LanguageModelRunner, context: EncoderOutputs, simulate: bool, start: Tensor, language: Any
) -> Tensor:
    """Return each row's token for the language. With none given, the model picks it."""
    codes = {
        name.strip("<|>"): token for name, token in runner.description.generation_config["lang_to_id"].items()
    }
    if language is not None:
        return torch.full_like(start, _choose(codes, language, "language"))
    logits = runner.logits(start[:, None], torch.ones_like(start[:, None]), simulate, context)
    tokens = torch.tensor(list(codes.values()))
    return tokens[logits.cpu()[:, 0, tokens].argmax(1)]


def _choose(known: Mapping[str, int], name: Any, what: str) -> int:
    if not isinstance(name, str) or name not in known:
        raise TrtQuantError(
            f"{name!r:.40} is no {what} of this model", remedy=f"Choose among {', '.join(sorted(known))}."
        )
    return known[name]
