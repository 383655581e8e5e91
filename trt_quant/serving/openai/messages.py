"""Turns OpenAI's messages into transformers' form. An image must be in the request itself."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Sequence
from typing import Any

from trt_quant.common.text import first_line
from trt_quant.data import media
from trt_quant.data.conversations import Conversation
from trt_quant.errors import TrtQuantError
from trt_quant.serving.errors import BadField
from trt_quant.serving.openai.schemas import Message, Part, ToolCall

_MOST_PARTS, _MOST_IMAGES = 8192, 16
# A small file can unpack to gigabytes.
_MOST_PIXELS, _SHORT_SIDE = 2**26, 512
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def read_messages(messages: Sequence[Message]) -> Conversation:
    lists = (
        own
        for one in messages
        for own in (one.get("content"), one.get("tool_calls"))
        if isinstance(own, list)
    )
    if sum(map(len, lists)) > _MOST_PARTS:
        raise BadField("messages", f"they have more than {_MOST_PARTS} parts and calls", remedy="Send fewer.")
    images, conversation = _Images(), []
    for index, message in enumerate(messages):
        given: dict[str, Any] = {name: value for name, value in message.items() if value is not None}
        content, where = given.get("content", given.get("refusal")), f"messages[{index}].content"
        if content is None and message["role"] != "assistant":
            raise BadField.missing(where)
        if isinstance(content, list):
            content = [_part(part, f"{where}[{place}]", images) for place, part in enumerate(content)]
        role = "system" if message["role"] == "developer" else message["role"]
        plain: dict[str, Any] = given | {"role": role, "content": content or ""}
        if calls := plain.pop("tool_calls", None):
            plain["tool_calls"] = [*map(_call, calls)]
        conversation.append(plain)
    return conversation


def _part(part: Part, where: str, images: _Images) -> dict[str, Any]:
    kind = part["type"]
    value: Any = part.get(kind)
    if value is None:
        raise BadField.missing(f"{where}.{kind}")
    if kind != "image_url":
        return {"type": "text", "text": value}
    return {
        "type": "image",
        "image": images.open(value if isinstance(value, str) else value["url"], f"{where}.{kind}"),
    }


def _call(call: ToolCall) -> dict[str, Any]:
    """Chat templates take the arguments as an object, and OpenAI as its text."""
    text = call["function"]["arguments"]
    try:
        arguments = json.loads(text or "{}") if isinstance(text, str) else text
    except (ValueError, RecursionError):  # Some model wrote it so, and was told of its mistake.
        arguments = text
    return {**call, "type": "function", "function": {**call["function"], "arguments": arguments}}


class _Images:
    """Opens one request's images, within its limits."""

    def __init__(self) -> None:
        self._count = self._pixels = 0

    def open(self, url: str, where: str) -> Any:
        from PIL import Image

        head, _, data = url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise BadField(
                where,
                "the server fetches no URL, and reads no file",
                remedy="Send `data:image/png;base64,...`.",
            )
        try:
            file = io.BytesIO(base64.b64decode(data))
            width, height = Image.open(file, formats=_FORMATS).size
        except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
            raise BadField(where, cause, remedy=f"Send {', '.join(_FORMATS)} data in base64.") from error
        # A processor may enlarge a thin image to its own short side before it crops.
        enlarged = _SHORT_SIDE**2 * max(width, height) // min(width, height)
        self._count, self._pixels = self._count + 1, self._pixels + max(width * height, enlarged)
        if self._count > _MOST_IMAGES or self._pixels > _MOST_PIXELS:
            cause = f"a request may have {_MOST_IMAGES} images, with {_MOST_PIXELS} pixels in all"
            raise BadField(where, cause, remedy="Send fewer, smaller or less thin ones.")
        try:
            return media.read_image(file, "RGB")
        except TrtQuantError as error:
            raise BadField(where, error.cause, remedy="Send another image.") from error
