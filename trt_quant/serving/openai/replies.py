"""Splits the text of a chat's answer into reasoning, content and tool calls, as it comes."""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import _pytree as pytree

from trt_quant.serving.jobs import Piece

REASONING = ("reasoning_content", "thinking", "reasoning")
"""The names that response templates have for it."""
CONSTRAINED_CALLS = "constrained_calls"
"""A field of our own, whose text a grammar holds to the form `CALL`."""
CALL = ('{"name": ', ', "arguments": ', "}")


class CallSyntax(NamedTuple):
    """How a model writes a call.

    Attributes:
        parse: transformers' parser, for the text of one call with its markers.
        closer: The pattern of its last marker, if it has one.
        is_json: Whether half a call fails to parse. Otherwise it just lacks arguments.
    """

    parse: Callable[[str], dict[str, Any]]
    closer: Any
    is_json: bool


class Reading(NamedTuple):
    """How to read a request's answers.

    Attributes:
        new_parser: Makes transformers' streaming parser. Without one, all text belongs to `only_field`.
    """

    new_parser: Callable[[], Any] | None = None
    syntax: CallSyntax | None = None
    only_field: str = "content"
    has_one_call: bool = False


class Reply:
    """Reads one answer. A tool call is sent once it is whole, and one that can't be read becomes content."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._parser = reading, reading.new_parser and reading.new_parser()
        self._since_call, self._constrained, self._call_count = "", "", 0
        self._spaces = defaultdict[str, str | None](lambda: None)
        self._delta: dict[str, Any] = {}

    @property
    def has_calls(self) -> bool:
        return self._call_count > 0

    def read(self, piece: Piece) -> dict[str, Any]:
        """Return what the piece adds to the message."""
        self._delta, self._since_call = {}, self._since_call + piece.text
        if self._parser is None:
            self._add(self._reading.only_field, piece.text)
        else:
            events = self._parser.feed(piece.text) + (self._parser.finalize()[1] if piece.finish else [])
            for event in events:
                if event["field"] != "tool_calls" and event["type"] == "region_chunk":
                    self._add(event["field"], event["text"])
                elif event["field"] == "tool_calls" and event["type"] == "region_close":
                    self._add_written_call(piece, **event["value"])
        if piece.finish and self._constrained != "]":
            self._add_text("content", self._constrained.lstrip("[, "))
        return self._delta

    def _add(self, field: str, text: str) -> None:
        if field != CONSTRAINED_CALLS:
            return self._add_text("reasoning_content" if field in REASONING else "content", text)
        self._constrained += text
        for name, arguments, rest in _whole_calls(self._constrained) if "}" in text else ():
            self._add_call(name, arguments)
            self._constrained = rest

    def _add_written_call(self, piece: Piece, opener: str, body: str) -> None:
        syntax: Any = self._reading.syntax
        # The last such text, since the reasoning may have drafted it. The prompt may have the first spaces.
        opener = opener.lstrip()
        rest = self._since_call[max(self._since_call.rfind(opener + body), 0) :]
        # Its closer may be the stop string, or the end token.
        closer = syntax.closer and syntax.closer.search(rest + piece.ending, len(opener))
        end = closer.end() if closer else len(rest)
        is_whole = closer or syntax.is_json or (syntax.closer is None and piece.is_end)
        calls = _parsed_calls(syntax, (rest + piece.ending)[:end]) if is_whole else []
        for name, arguments in calls:
            self._add_call(name, arguments)
        if not calls:
            self._add_text("content", rest[:end])
        self._since_call = rest[end:]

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


def _parsed_calls(syntax: CallSyntax, text: str) -> list[tuple[str, str]]:
    """Return each call's name and arguments, or nothing if the text is malformed."""
    try:
        found, calls = syntax.parse(text)["tool_calls"], []
        for call in pytree.tree_leaves(found, lambda one: not isinstance(one, list)):
            function = call.get("function", call)
            arguments = function.get("arguments", function.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            # An escape may spell half a surrogate pair, which no response can hold.
            written = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False).encode(
                errors="backslashreplace"
            )
            calls.append((function["name"].encode().decode(), written.decode()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []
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
