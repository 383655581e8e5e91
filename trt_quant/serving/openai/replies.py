"""Splits the text of a chat's answer into reasoning, content and tool calls, as it comes."""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

REASONING = ("reasoning_content", "thinking", "reasoning")
"""The names that response templates have for it."""
CONSTRAINED_CALLS = "constrained_calls"
"""A field of our own, whose text a grammar holds to the form `CALL`."""
CALL = ('{"name": ', ', "arguments": ', "}")


class Reading(NamedTuple):
    """How to read a request's answers.

    Attributes:
        new_parser: Makes transformers' response parser. Without one, all text belongs to `only_field`.
    """

    new_parser: Callable[[], Any] | None = None
    only_field: str = "content"
    has_one_call: bool = False


class Reply:
    """Reads one answer. A tool call is sent once it is whole, and one that can't be read becomes content."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._parser = reading, reading.new_parser and reading.new_parser()
        self._only_field, self._call_text, self._call_count = reading.only_field, "", 0
        self._spaces = defaultdict[str, str | None](lambda: None)
        self._delta: dict[str, Any] = {}

    @property
    def has_calls(self) -> bool:
        return self._call_count > 0

    def read(self, text: str, is_last: bool, is_cut: bool) -> dict[str, Any]:
        """Return what the text adds to the message. `is_cut` tells that the model had not ended it."""
        self._delta = {}
        if self._parser is None:
            self._add(self._only_field, text)
        else:
            try:
                self._handle(self._parser.feed(text), is_cut=False)
                text = ""
                if is_last:
                    self._handle(self._parser.finalize()[1], is_cut)
            except (ValueError, KeyError, RecursionError):  # The parser can't go on after a malformed call.
                self._parser, self._only_field, self._call_text = None, "content", self._call_text + text
                self._give_up_call()
        if is_last:
            self._give_up_call()
        return self._delta

    def _handle(self, events: Iterable[dict[str, Any]], is_cut: bool) -> None:
        for event in events:
            if event["type"] == "region_chunk":
                self._add(event["field"], event["text"])
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                # Half a call may parse, and then lack arguments.
                calls = [] if is_cut else _as_calls(event["value"])
                for name, arguments in calls:
                    self._add_call(name, arguments)
                    self._call_text = ""
                self._give_up_call()

    def _add(self, field: str, text: str) -> None:
        if field not in ("tool_calls", CONSTRAINED_CALLS):
            return self._add_text("reasoning_content" if field in REASONING else "content", text)
        self._call_text += text
        if field == CONSTRAINED_CALLS and "}" in text:
            for name, arguments, rest in _whole_calls(self._call_text):
                self._add_call(name, arguments)
                self._call_text = rest
        if field == CONSTRAINED_CALLS and self._call_text == "]":
            self._call_text = ""

    def _add_text(self, key: str, text: str) -> None:
        if self._reading.new_parser is not None:
            # The parser strips a field's ends. So space waits for more text, and none comes first.
            text = text.lstrip() if self._spaces[key] is None else f"{self._spaces[key]}{text}"
            if text:
                self._spaces[key], text = text[len(text.rstrip()) :], text.rstrip()
        if text:
            self._delta[key] = self._delta.get(key, "") + text

    def _add_call(self, name: str, arguments: str) -> None:
        if not (self.has_calls and self._reading.has_one_call):
            # Mistral's template takes only ids of nine letters and digits.
            call = {"index": self._call_count, "id": uuid.uuid4().hex[:9], "type": "function"}
            self._delta.setdefault("tool_calls", []).append(
                {**call, "function": {"name": name, "arguments": arguments}}
            )
            self._call_count += 1

    def _give_up_call(self) -> None:
        self._add_text("content", self._call_text)
        self._call_text = ""


def _as_calls(value: Any) -> list[tuple[str, str]]:
    """Return the names and arguments in a parsed field, or nothing if it has another shape."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            return []
        arguments = function.get("arguments", function.get("parameters", {}))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        # An escape may spell half a surrogate pair, which no response can hold.
        calls.append(
            (name.encode(errors="replace").decode(), text.encode(errors="backslashreplace").decode())
        )
    return calls


def _whole_calls(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield each call's name, its arguments as they were written, and the text after it."""
    decoder = json.JSONDecoder(parse_int=str)
    while (start := text.find(CALL[0])) >= 0:
        try:
            _, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return
        name, after = decoder.raw_decode(text, start + len(CALL[0]))
        arguments, text = text[after + len(CALL[1]) : end - len(CALL[2])], text[end:]
        yield name, arguments, text
