"""How a model marks reasoning and tool calls, by its tokenizer's response template."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from trt_quant.serving.openai.replies import REASONING, CallSyntax, Reading
from trt_quant.serving.openai.templates import RenderedChat

Fields = Mapping[str, Mapping[str, Any]]


class Markers:
    """Those of one request's answers.

    Attributes:
        fields: The template's. There are none without one.
        reasoning: The one of them for reasoning, if any.
        is_reasoning: Whether the prompt has opened that field and left it open.
        has_reasoned: Whether it has closed it too.
    """

    def __init__(self, tokenizer: Any, chat: RenderedChat) -> None:
        # Older releases of transformers have no such attribute.
        self._tokenizer, self._template = tokenizer, getattr(tokenizer, "response_template", None) or {}
        self.fields: Fields = self._template.get("fields", {})
        anchor = _pattern(self._template, "start_anchor")
        # Without its anchor, the parser would read the whole prompt as the answer's beginning.
        self._prefix = "" if anchor is None else chat.text if anchor.search(chat.text) else chat.opening()
        self.reasoning: Fields = {name: self.fields[name] for name in REASONING if name in self.fields}
        events = self._parser(self.reasoning, self._prefix).initial_events if self.reasoning else []
        self.has_reasoned = bool(events) and events[-1]["type"] == "region_close"
        self.is_reasoning = bool(events) and not self.has_reasoned

    def of_reasoning(self, side: str) -> str | None:
        """Return the marker that is to "open" or "close" it, unless the template has only a pattern."""
        return next((_literal(field, side) for field in self.reasoning.values()), None)

    def call_opener(self) -> str | None:
        """Return a text with which the model begins a call, and nothing else."""
        patterns = {name: _pattern(field, "open") for name, field in self.fields.items()}

        def opened(token: str) -> list[str]:
            return [name for name, one in patterns.items() if one and one.fullmatch(token, partial=True)]

        tokens = (
            one for one in self._tokenizer.get_added_vocab() if one.strip() and opened(one) == ["tool_calls"]
        )
        return _literal(self.fields["tool_calls"], "open") or next(tokens, None)

    def among(self, special: Mapping[int, str]) -> frozenset[int]:
        """Return the special tokens that a parser looks for. Any other would end up in the content."""
        written = json.dumps(self.fields, ensure_ascii=False).replace("\\", "")
        sides = (_pattern(field, side) for field in self.fields.values() for side in ("open", "close"))
        patterns = [*filter(None, sides)]
        return frozenset(
            id
            for id, text in special.items()
            if text in written or any(one.fullmatch(text) for one in patterns)
        )

    def reading(self, fields: Fields, tools: Sequence[Any], has_one_call: bool) -> Reading:
        """Return how to read an answer that has these fields. The `tools` give the arguments their types."""
        syntax = None
        if (own := fields.get("tool_calls")) is not None:
            template = {**self._template, "fields": {"tool_calls": own}}
            parse = functools.partial(self._tokenizer.parse_response, schema=template, prefix="", tools=tools)
            syntax = CallSyntax(parse, _pattern(own, "close"), own.get("content") == "json")
        return Reading(
            functools.partial(self._parser, fields, self._prefix), syntax, has_one_call=has_one_call
        )

    def constrained_reading(self, fields: Fields) -> Reading:
        """The grammar starts after the prompt, so no text of that may open one of its fields."""
        if len(fields) == 1:
            return Reading(only_field=next(iter(fields)))
        prefix = (self.of_reasoning("open") or self._prefix) if self.is_reasoning else ""
        return Reading(functools.partial(self._parser, fields, prefix))

    def _parser(self, fields: Fields, prefix: str) -> Any:
        """Return a parser that only tells the fields' texts apart, and so can't fail."""
        plain = {name: _as_text(name, field) for name, field in fields.items()}
        return self._tokenizer.get_response_parser({**self._template, "fields": plain}, prefix=prefix)


def _as_text(name: str, field: Mapping[str, Any]) -> dict[str, Any]:
    """Return a field with the same markers, whose text is not parsed. A call keeps its opener."""
    opening, closing = (
        {key: field[key] for key in (side, f"{side}_pattern") if key in field} for side in ("open", "close")
    )
    if name != "tool_calls":
        return {**opening, **closing, "transform": "{content}"}
    return {
        "open_pattern": f"(?P<opener>{getattr(_pattern(field, 'open'), 'pattern', '')})",
        **closing,
        "content_args": {"strip": False},
        "transform": {"opener": "{opener}", "body": "{content}"},
    }


def _literal(spec: Mapping[str, Any], key: str) -> str | None:
    """A response template gives a marker as a text, as a list of texts, or under another key as a pattern."""
    return next(iter(spec[key]), None) if isinstance(spec.get(key), list) else spec.get(key)


def _pattern(spec: Mapping[str, Any], key: str) -> Any:
    texts = (
        [spec[key]] if isinstance(spec.get(key), str) else sorted(spec.get(key, ()), key=len, reverse=True)
    )
    pattern = spec.get(f"{key}_pattern") or "|".join(map(regex.escape, texts))
    return regex.compile(pattern, regex.DOTALL) if pattern else None
