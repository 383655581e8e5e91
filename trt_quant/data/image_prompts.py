"""Turns a text or a conversation with images into a model's inputs, with the checkpoint's own processor."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from trt_quant.checkpoints.preprocessors import load_processor
from trt_quant.common.text import first_line
from trt_quant.data import media
from trt_quant.data.conversations import (
    Conversation,
    images_of,
    in_the_form_of,
    is_conversation,
    question_about,
    with_images_opened,
)
from trt_quant.errors import TrtQuantError

# They vary, so that the text's layers are not fitted to one question.
_QUESTIONS = (
    "Describe this image in detail.",
    "What is the main subject here, and which colours stand out?",
    "Is there any writing in this picture? If so, read it out.",
    "How many objects can you count, and where are they?",
)


def takes_images(model: Any) -> bool:
    """Whether it continues a text, and has transformers' common interface for the features of images."""
    owners = (model, getattr(model, "base_model", None))
    is_for_text = getattr(model, "main_input_name", None) == "input_ids" and model.can_generate()
    return (
        is_for_text
        and not model.config.is_encoder_decoder
        and any(hasattr(owner, "get_image_features") for owner in owners)
    )


def is_whole(processor: Any) -> bool:
    """Whether it prepares the text too, unlike an image processor."""
    return hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")


def placeholder_of(processor: Any) -> str:
    """Return what stands for an image in a text."""
    return str(getattr(processor, "image_token", None) or "<image>")


def has_template(processor: Any) -> bool:
    return bool(processor.chat_template or processor.tokenizer.chat_template)


def process(
    processor: Any, prompt: str | Conversation, images: Sequence[Any] = (), /, **variables: Any
) -> dict[str, Tensor]:
    """Return a batch of one prompt.

    `images` are those that its text has placeholders for, and `variables` are for the chat template.
    """
    images = [*images] if isinstance(prompt, str) else [*images_of(prompt), *images]
    if not isinstance(prompt, str) and not has_template(processor):
        raise TrtQuantError(
            "the processor has no chat template", remedy="Send plain text, without `chat` (--chat)."
        )
    try:
        if isinstance(prompt, str):
            found = processor(text=[prompt], images=images or None, return_tensors="pt")
        else:
            template = None if processor.chat_template else processor.tokenizer.chat_template
            apply = functools.partial(processor.apply_chat_template, chat_template=template, **variables)
            found = apply(
                in_the_form_of(apply, prompt),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"images": images} if len(images) > len(images_of(prompt)) else None,
            )
    except Exception as error:  # A processor or a template may raise anything.
        remedy = f"Pass files or PIL images, with a part or a {placeholder_of(processor)} for each."
        if isinstance(prompt, str) and placeholder_of(processor) not in prompt:
            remedy = (
                f"Pass chat=True (--chat), or write {placeholder_of(processor)} where each image belongs."
            )
        raise TrtQuantError(
            f"the checkpoint's processor fails on a prompt ({type(error).__name__}: {first_line(error)})",
            remedy=remedy,
        ) from error
    # Some add labels, for training.
    return {name: one for name, one in found.items() if name != "labels" and one is not None}


def ask_about(processor: Any, images: Sequence[Any], text: str) -> dict[str, Tensor]:
    """Return the inputs for a question of our own, in the chat template if that has a place for images."""
    if has_template(processor):
        try:
            return process(processor, question_about(images, text))
        except TrtQuantError:
            pass
    return process(processor, f"{placeholder_of(processor)}\n" * len(images) + text, images)


def shows_images(item: Any) -> bool:
    """Whether an item of a data set is an image, or a conversation with one."""
    if (messages := conversation_in(item)) is None:
        return media.image_in(item) is not None
    contents = (message["content"] for message in messages if is_conversation(message.get("content")))
    return any(part.get("type") in ("image", "image_url") for parts in contents for part in parts)


def conversation_in(item: Any) -> Any:
    messages = item.get("messages") if isinstance(item, Mapping) else item
    return messages if is_conversation(messages) else None


def image_batches(model: Any, items: Iterable[Any], given: Any) -> Iterator[dict[str, Tensor]]:
    """Yield a batch for each conversation, and for a question about each image or file."""
    processor = given if is_whole(given) else load_processor(model, "AutoProcessor")
    if not is_whole(processor):
        raise TrtQuantError(
            "it has no processor for texts with images",
            where=type(model).__name__,
            remedy="Save one beside the weights, or pass batches of the model's inputs.",
        )
    for index, item in enumerate(items):
        if (messages := conversation_in(item)) is not None:
            yield process(processor, with_images_opened(messages, iter(())))
        else:
            image = media.image_of(item, "RGB", f"image {index}")
            yield ask_about(processor, [image], _QUESTIONS[index % len(_QUESTIONS)])
