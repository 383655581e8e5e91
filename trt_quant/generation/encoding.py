"""Turns texts and conversations into token ids, and their images into the model's further inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from trt_quant.data import conversations, image_prompts
from trt_quant.errors import TrtQuantError
from trt_quant.generation import preprocessors, prompting
from trt_quant.generation.runner import LanguageModelRunner

_NONE: Mapping[str, Any] = MappingProxyType({})


class Encoded(NamedTuple):
    """A prompt's tokens. If it has images, `images` is the rest of what the processor makes of it."""

    ids: list[int]
    images: dict[str, Tensor] | None = None


def encode_prompts(
    runner: LanguageModelRunner,
    tokenizer: Callable[[], Any],
    prompts: Sequence[Any],
    chat: bool,
    images: Any,
    variables: Mapping[str, Any] = _NONE,
) -> list[Encoded]:
    """`prompts` are texts, conversations or token ids, and `images` are for their placeholders, in order.

    A conversation's chat template gets the `variables`.
    """
    spare = iter(images)
    prompts = [
        conversations.with_images_opened(one, spare) if conversations.is_conversation(one) else one
        for one in prompts
    ]
    within = [conversations.images_of(one) if conversations.is_conversation(one) else [] for one in prompts]
    if not images and not any(within):
        runner.images.check_present(False)
        return [Encoded(_encode_text(runner, tokenizer, one, chat, variables)) for one in prompts]
    runner.images.check_taken()
    rest = [*map(conversations.open_image, spare)]
    if (processor := runner.images.processor) is None:
        rows = [_tokens(tokenizer, one, chat, variables) for one in prompts]
        if any(within) and rest:
            raise TrtQuantError("there are more images than parts for them", remedy="Leave the others out.")
        return _widened(runner, tokenizer, rows, [*itertools.chain(*within), *rest])
    shares = _share_out(prompts, rest, image_prompts.placeholder_of(processor))
    runner.images.check_present(all(own or inner for own, inner in zip(shares, within, strict=True)))
    return [
        _processed(processor, prompt, chat, own, variables)
        if own or inner
        else Encoded(_encode_text(runner, tokenizer, prompt, chat, variables))
        for prompt, own, inner in zip(prompts, shares, within, strict=True)
    ]


def template_processor(runner: LanguageModelRunner, has_images: bool) -> Any:
    """Return the processor if a chat takes its template, and None if it takes the tokenizer's."""
    processor = runner.images.processor if has_images or not runner.description.chats_by_tokenizer else None
    return processor if processor is not None and processor.chat_template else None


def _encode_text(
    runner: LanguageModelRunner,
    tokenizer: Callable[[], Any],
    prompt: Any,
    chat: bool,
    variables: Mapping[str, Any],
) -> list[int]:
    """Return the tokens of a prompt with no images. Only a chat needs the processor, for its template."""
    is_chat = conversations.is_conversation(prompt) or (chat and isinstance(prompt, str))
    if is_chat and (processor := template_processor(runner, False)) is not None:
        return _processed(processor, prompt, chat, [], variables).ids
    return _tokens(tokenizer, prompt, chat, variables)


def _tokens(tokenizer: Callable[[], Any], prompt: Any, chat: bool, variables: Mapping[str, Any]) -> list[int]:
    if isinstance(prompt, str):
        return prompting.encode(tokenizer(), prompt, chat)
    if conversations.is_conversation(prompt):
        return prompting.encode_chat(tokenizer(), conversations.with_plain_texts(prompt), **variables)
    return prompt


def _share_out(prompts: Sequence[Any], images: list[Any], placeholder: str) -> list[list[Any]]:
    """Return each text's images. With no placeholders, one text takes them all, or each text takes one."""
    counts = [one.count(placeholder) if isinstance(one, str) and images else 0 for one in prompts]
    if images and not any(counts) and all(isinstance(one, str) for one in prompts):
        counts = [len(images)] if len(prompts) == 1 else [int(len(prompts) == len(images))] * len(prompts)
    if sum(counts) != len(images):
        raise _miscounted(sum(counts), len(images), placeholder)
    return [
        images[stop - count : stop] for count, stop in zip(counts, itertools.accumulate(counts), strict=True)
    ]


def _processed(
    processor: Any, prompt: Any, chat: bool, images: list[Any], variables: Mapping[str, Any]
) -> Encoded:
    if isinstance(prompt, str) and chat:
        prompting.check_text(prompt)
        is_placed = image_prompts.placeholder_of(processor) in prompt
        prompt, images = conversations.question_about([] if is_placed else images, prompt), images * is_placed
    found = image_prompts.process(processor, prompt, images, **variables)
    found.pop("attention_mask", None)
    return Encoded(found.pop("input_ids")[0].tolist(), found)


def _widened(
    runner: LanguageModelRunner, tokenizer: Callable[[], Any], rows: list[list[int]], images: list[Any]
) -> list[Encoded]:
    """With an image processor alone, each placeholder is repeated for all the tokens of its image."""
    if len(runner.images.names) > 1:
        raise TrtQuantError(
            "it has no processor for texts with images",
            where=runner.artifact.file_name,
            remedy=f"Pass token ids with {' and '.join(runner.images.names)}, or compile with one.",
        )
    token, size = runner.description.image_token, runner.images.length
    counts = [row.count(token) for row in rows]  # type: ignore[arg-type]
    if sum(counts) != len(images):
        raise _miscounted(sum(counts), len(images), tokenizer().convert_ids_to_tokens(token))
    return [
        Encoded(
            [one for id in row for one in [id] * (size if id == token else 1)],
            {"pixel_values": pixels} if len(pixels) else None,
        )
        for row, pixels in zip(rows, preprocessors.pixel_values(runner.artifact, images, counts), strict=True)
    ]


def _miscounted(placeholders: int, images: int, placeholder: str) -> TrtQuantError:
    return TrtQuantError(
        f"the prompts have {placeholders} placeholders for {images} images",
        remedy=f"Write {placeholder} where each image belongs.",
    )
