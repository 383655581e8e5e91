"""Checks conversations in transformers' form, and opens their images. It never fetches a URL."""

from __future__ import annotations

import base64
import binascii
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trt_quant.common.files import as_path
from trt_quant.data import media
from trt_quant.errors import TrtQuantError

Conversation = list[dict[str, Any]]

_SOURCES = ("image", "url", "path", "base64", "image_url")
_MARK = "some words of a message"
_FORM = 'Write {"role": "user", "content": ...}, with a text or a list of parts of the types text and image.'


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(one, Mapping) for one in value)


def with_images_opened(messages: Sequence[Mapping[str, Any]], spare: Iterator[Any]) -> Conversation:
    """Return a copy whose image parts hold PIL images. A part that names none takes the next of `spare`."""
    copies = []
    for index, message in enumerate(messages):
        content, where = message.get("content"), f"message {index}"
        is_empty = content is None and "tool_calls" in message
        is_readable = is_empty or isinstance(content, str) or is_conversation(content)
        if not isinstance(message.get("role"), str) or not is_readable:
            raise TrtQuantError("it has no role, or no content that can be read", where=where, remedy=_FORM)
        parts = {"content": [_part(one, spare, where) for one in content]} if is_conversation(content) else {}  # type: ignore[union-attr]
        copies.append({**message, **parts})
    return copies


def _part(part: Mapping[str, Any], spare: Iterator[Any], where: str) -> dict[str, Any]:
    if (kind := part.get("type")) == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in ("image", "image_url"):
        raise TrtQuantError(f"its part of the type {kind!r:.30} can't be read", where=where, remedy=_FORM)
    key = next((key for key in _SOURCES if part.get(key) is not None), None)
    source = next(spare, None) if key is None else part[key]
    if source is None:
        remedy = 'Write {"type": "image", "image": FILE}, or pass `images`.'
        raise TrtQuantError("one of its parts names no image", where=where, remedy=remedy)
    source = source.get("url") if isinstance(source, Mapping) else source
    return {"type": "image", "image": open_image(f"data:,{source}" if key == "base64" else source)}


def _parts_of(conversation: Conversation) -> Iterator[dict[str, Any]]:
    for message in conversation:
        yield from message["content"] if isinstance(message.get("content"), list) else ()


def images_of(conversation: Conversation) -> list[Any]:
    return [part["image"] for part in _parts_of(conversation) if part["type"] == "image"]


def with_plain_texts(conversation: Conversation) -> Conversation:
    """Join the parts of each message that has only texts, which is the form that every tokenizer takes."""
    return [
        message | {"content": "".join(part["text"] for part in message["content"])}
        if isinstance(message.get("content"), list) and not images_of([message])
        else message
        for message in conversation
    ]


def in_the_form_of(template: Callable[[Conversation], str], conversation: Conversation) -> Conversation:
    """Turn each text into a list of parts if the template drops it otherwise, as LLaVA's silently does."""

    def shown(messages: Conversation) -> int:
        try:
            return template(messages).count(_MARK)
        except Exception:  # A template may raise anything.
            return 0

    # The real texts prove nothing: a short one is in the template's own words, and reasoning is cut out.
    is_text = [isinstance(one.get("content"), str) for one in conversation]
    marked = [
        one | {"content": _MARK} if own else one for one, own in zip(conversation, is_text, strict=True)
    ]
    if (count := shown(marked)) >= sum(is_text) or shown(_with_parts(marked)) <= count:
        return conversation
    return _with_parts(conversation)


def _with_parts(conversation: Conversation) -> Conversation:
    return [
        one | {"content": [{"type": "text", "text": one["content"]}]}
        if isinstance(one.get("content"), str)
        else one
        for one in conversation
    ]


def question_about(images: Sequence[Any], text: str) -> Conversation:
    parts = [*({"type": "image", "image": one} for one in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if images else text}]


def open_image(source: Any) -> Any:
    """Return a PIL image for a file or a ``data:`` URL. An image or an array is returned as it is."""
    if isinstance(source, str) and source.startswith("data:"):
        try:
            content = base64.b64decode(source.rpartition(",")[2])
        except (binascii.Error, ValueError):
            raise TrtQuantError("an image's data is not base64", remedy="Encode it again.") from None
        return media.read_image(io.BytesIO(content), "RGB")
    if isinstance(source, str) and re.match(r"\w{2,}://", source):
        raise TrtQuantError(
            "images are not downloaded", where=source[:80], remedy="Pass a file or a PIL image."
        )
    if isinstance(source, str | os.PathLike):
        return media.read_image(as_path(source), "RGB")
    # A processor would take a list's strings for URLs.
    if not hasattr(source, "__array_interface__") and getattr(source, "ndim", None) != 3:
        raise TrtQuantError(f"{source!r:.40} is no image", remedy="Pass files or PIL images.")
    return source
