"""Finds the text in a record of a data set, or says which fields could be named."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from trt_quant.errors import TrtQuantError

_TEXT_FIELDS = ("text", "content", "sentence", "document", "messages")
_NO_TEXTS = ("id", "uuid", "label", "url", "language", "split", "version")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
)
_MOST_LISTED = 20


class Pair(str):
    """A text with a second one, such as a query with a passage. A tokenizer takes them as one sample."""

    second: str

    @classmethod
    def of(cls, first: str, second: str) -> Pair:
        pair = cls(first)
        pair.second = second
        return pair


def texts_of(record: Any, field: str | None) -> list[str]:
    """Return the record's text, or else every text at `field`, a path such as "data.paragraphs.context"."""
    if field is None:
        return [_text_of(record)]
    found = [
        value for path, value in _texts_by_path(record, wanted=_plain(field)) if _plain(path) == _plain(field)
    ]
    if not found:
        raise _name_one(f"there is no text in a field {field!r}", record)
    return [_text_of(value or "") for value in found]


def is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(
        isinstance(one, Mapping) and "role" in one and ("content" in one or "tool_calls" in one)
        for one in value
    )


def holds_text(record: Any) -> bool:
    return any(value is not None for _, value in _texts_by_path(record))


def _text_of(record: Any) -> str:
    """Return the text of a string, a chat, or an object with a known field or with no text but one."""
    if isinstance(record, Pair):
        return record
    if isinstance(record, str):
        # JSON can hold lone surrogates, which no tokenizer takes.
        return record.encode(errors="replace").decode()
    if is_chat(record):
        return "\n".join(_content_of(message.get("content")) for message in record)
    if not isinstance(record, Mapping):
        raise TrtQuantError(f"{json.dumps(record, default=repr):.40} is no text")
    fields = {_plain(name): value for name, value in record.items()}
    if all(isinstance(fields.get(name), str) for name in ("text", "text_pair")):
        return Pair.of(_text_of(fields["text"]), _text_of(fields["text_pair"]))
    if name := next((name for name in _TEXT_FIELDS if name in fields), None):
        if isinstance(fields[name], Mapping):
            # Its error would list paths that start within this field.
            try:
                return _text_of(fields[name])
            except TrtQuantError:
                raise _name_one(f"the field {name!r} holds no single text", record) from None
        return _text_of("" if fields[name] is None else fields[name])
    holders = tuple(
        name
        for name, one in fields.items()
        if holds_text(one) and not _is_metadata(name, one, "target" in fields)
    )
    texts = {name for name in holders if isinstance(fields[name], str) or is_chat(fields[name])}
    names = next((names for names in _EXCHANGES if texts >= set(names)), holders)
    if not (names in _EXCHANGES or len(names) == 1) or not texts >= set(names):
        found = "the text could be in another" if holders else "no other field holds one"
        raise _name_one(f"there is no field 'text', and {found}", record)
    return "\n".join(_text_of(fields[name]) for name in names if fields[name])


def _content_of(content: Any) -> str:
    """Return a message's text. A list of parts may also hold images."""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "\n".join(_text_of(part["text"]) for part in content if part.get("text"))
    return _text_of(content or "")


def _is_metadata(name: str, value: Any, is_pair: bool) -> bool:
    # A source may be a site's name, or the text to translate.
    return isinstance(value, str) and (
        name in _NO_TEXTS or (name == "source" and not is_pair and value.isascii() and " " not in value)
    )


def _texts_by_path(value: Any, path: str = "", wanted: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each string, chat and null at any depth. The items of a list share its path.

    A chat is taken apart if the `wanted` path leads into it, and an empty list on the way there is a null.
    """
    leads_on = bool(wanted) and f"{wanted}.".startswith(f"{_plain(path)}.")
    if (
        value is None
        or isinstance(value, str)
        or (is_chat(value) and (not leads_on or wanted == _plain(path)))
    ):
        yield path, value
    elif isinstance(value, Mapping):
        for name, one in value.items():
            yield from _texts_by_path(one, f"{path}.{name}" if path else str(name), wanted)
    elif isinstance(value, list | tuple):
        yield from [(wanted, None)] if leads_on and not value else ()
        for one in value:
            yield from _texts_by_path(one, path, wanted)


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _name_one(cause: str, record: Any) -> TrtQuantError:
    paths = list({path: None for path, value in _texts_by_path(record) if path and value is not None})
    listed = ", ".join(paths[:_MOST_LISTED]) + ", ..." * (len(paths) > _MOST_LISTED)
    remedy = f"Name one of its fields with --text-field, or text_field= in Python: {listed}."
    return TrtQuantError(cause, remedy=remedy if paths else None)
