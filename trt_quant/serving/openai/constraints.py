"""Decides what a chat's answer may be, as a grammar, and how it is then read.

The model's response template tells how it marks reasoning and tool calls. A call that a grammar holds to its
schema is JSON, whatever the model's own syntax, since only then do the schema's rules apply as written.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from trt_quant.serving.errors import BadField
from trt_quant.serving.grammars import json_rule, text_rule
from trt_quant.serving.jobs import Constraint, JobMaker
from trt_quant.serving.openai.replies import CALL, CONSTRAINED_CALLS, REASONING, CallSyntax, Reading
from trt_quant.serving.openai.schemas import ChatRequest, Tool
from trt_quant.serving.openai.templates import RenderedChat

_SPACE = r"/[ \n]{1,4}/?"
_JSON_START = r'(?=[-\d"\[{tfn])'
_OPEN = ("region_open", "region_chunk")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def offered_tools(asked: ChatRequest) -> list[Tool]:
    """Return the tools that the model may call."""
    if len({tool["function"]["name"] for tool in asked.tools}) < len(asked.tools):
        raise BadField("tools", "two of them have the same name", remedy="Give each its own.")
    choice = asked.tool_choice
    if isinstance(choice, str):
        tools = [] if choice == "none" else asked.tools
    else:
        tools = [tool for tool in asked.tools if tool["function"]["name"] == choice["function"]["name"]]
    if not tools and choice not in ("none", "auto"):
        raise BadField("tool_choice", "`tools` has no such tool", remedy="Name one of them, or leave it out.")
    return tools


class AnswerForm:
    """The form of one request's answers.

    Attributes:
        constraint: None if the model is free.
        reading: For each `Reply`.
    """

    def __init__(self, jobs: JobMaker, asked: ChatRequest, chat: RenderedChat) -> None:
        self._tokenizer, self._grammars = jobs.runner.tokenizer, jobs.grammars
        self._tools, self._has_one_call = offered_tools(asked), not asked.parallel_tool_calls
        # Older releases of transformers have none.
        self._template = getattr(self._tokenizer, "response_template", None) or {"fields": {}}
        self._fields: Mapping[str, Any] = self._template["fields"]
        anchor = _pattern(self._template, "start_anchor")
        # Without its anchor, the parser would read the whole prompt as the answer's beginning.
        self._prefix = "" if anchor is None else chat.text if anchor.search(chat.text) else chat.opening()
        self._reasoning = name = next((name for name in REASONING if name in self._fields), None)
        # The prompt may have opened the reasoning, or closed it too.
        events = self._parser({name: self._fields[name]}).initial_events if name else []
        self._last_event = events[-1]["type"] if events else None
        if asked.reasoning_effort == "none" and self._last_event in _OPEN:
            cause = "the model's chat template makes it reason"
            raise BadField("reasoning_effort", cause, remedy="Leave it out.", code="unsupported_value")
        schema, may_call = _schema(asked), bool(self._tools) and asked.tool_choice == "auto"
        if may_call and not (chat.shows_tools and "tool_calls" in self._fields):
            lacking = "response template" if chat.shows_tools else "chat template"
            raise BadField(
                "tools",
                f"the model's tokenizer has no {lacking} for tool calls",
                remedy="Require a call with `tool_choice`, or compile the model with such a template.",
                code="unsupported_parameter",
            )
        self.constraint: Constraint | None = None
        if self._tools and not may_call:
            self._require_calls(is_named=asked.tool_choice != "required")
        elif schema is not None or any(tool["function"].get("strict") for tool in self._tools):
            self._require_schemas(schema)
        else:
            fields = {name: one for name, one in self._fields.items() if self._tools or name != "tool_calls"}
            self.reading = self._reading(fields) if fields else Reading()

    def markers(self, special: Mapping[int, str]) -> frozenset[int]:
        """Return the special tokens that the parser looks for. Any other would end up in the content."""
        if self.reading.new_parser is None:
            return frozenset()
        written = json.dumps(self._fields, ensure_ascii=False).replace("\\", "")
        patterns = [
            found
            for one in self._fields.values()
            for key in ("open", "close")
            if (found := _pattern(one, key))
        ]
        return frozenset(
            id
            for id, text in special.items()
            if text in written or any(one.fullmatch(text) for one in patterns)
        )

    def _require_calls(self, is_named: bool) -> None:
        more = "" if is_named or self._has_one_call else '(", " call)*'
        self._grammars.check("tool_choice")
        self._constrain(
            "tools", f'"[" call {more} "]"', self._call_rules(), {CONSTRAINED_CALLS: {"open": "["}}
        )

    def _require_schemas(self, schema: Mapping[str, Any] | None) -> None:
        """The answer is JSON for the schema, or any text if that is None. Or else it ends in a call."""
        field = "tools" if schema is None else "response_format"
        self._grammars.check(field)
        fields: dict[str, Any] = {"content": {} if schema is None else {"open_pattern": _JSON_START}}
        rules, answer = [f"content: {'OPENER' if schema is None else json_rule(schema)}"], "content"
        if self._tools:
            opener = self._call_opener(field)
            fields[CONSTRAINED_CALLS] = {"open": opener}
            opening = "opener" if schema is None else self._grammars.marker_rule(opener)
            answer = f"(content | {opening} {_SPACE} call)"
            rules += [*self._grammars.until_rules("opener", opener), *self._call_rules()]
        self._constrain(field, answer, rules, fields)

    def _constrain(self, field: str, answer: str, rules: Sequence[str], fields: dict[str, Any]) -> None:
        """`answer` is the expression for what follows the reasoning, and `fields` read it."""
        name, has_begun = self._reasoning, self._last_event in _OPEN
        opener, closer = (_literal(self._fields[name], key) if name else None for key in ("open", "close"))
        if has_begun and closer is None:
            cause = "the model's response template does not spell out where its reasoning ends"
            raise BadField(field, cause, remedy="Turn reasoning off.", code="unsupported_parameter")
        if name and closer and (has_begun or (opener and self._last_event is None)):
            rest = f"reasoning {_SPACE}"
            reasoning = rest if has_begun else f"({self._grammars.marker_rule(opener or '')} {rest})?"
            answer, rules = (
                f"{reasoning} {answer}",
                [*rules, *self._grammars.until_rules("reasoning", closer)],
            )
            fields = {name: self._fields[name], **fields}
        self.constraint = Constraint(self._grammars.matcher([f"start: {answer}", *rules], field), field)
        self.reading = self._reading(fields) if len(fields) > 1 else Reading(only_field=next(iter(fields)))

    def _call_rules(self) -> list[str]:
        rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(self._tools)))}"]
        for index, function in enumerate(tool["function"] for tool in self._tools):
            head = text_rule(f"{CALL[0]}{json.dumps(function['name'])}{CALL[1]}")
            schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
            rules.append(f"call_{index}: {head} {json_rule(schema)} {text_rule(CALL[2])}")
        return rules

    def _call_opener(self, field: str) -> str:
        """Return the text with which the model begins a call, and nothing else."""

        def opened(token: str) -> list[str]:
            patterns = {name: _pattern(one, "open") for name, one in self._fields.items()}
            return [name for name, one in patterns.items() if one and one.fullmatch(token, partial=True)]

        tokens = (token for token in self._tokenizer.get_added_vocab() if token.strip())
        found = _literal(self._fields["tool_calls"], "open")
        if found := found or next((token for token in tokens if opened(token) == ["tool_calls"]), None):
            return found
        raise BadField(
            field,
            "no token marks this model's calls, so no schema can be enforced while it may choose to call",
            remedy="Require a call with `tool_choice`, or send tools without `strict` and `response_format`.",
            code="unsupported_parameter",
        )

    def _parser(self, fields: Mapping[str, Any]) -> Any:
        """Return a parser that only tells the fields' texts apart, and so can't fail."""
        plain = {name: _as_text(name, one) for name, one in fields.items()}
        return self._tokenizer.get_response_parser({**self._template, "fields": plain}, prefix=self._prefix)

    def _reading(self, fields: Mapping[str, Any]) -> Reading:
        syntax = None
        if (own := fields.get("tool_calls")) is not None:
            template = {**self._template, "fields": {"tool_calls": own}}
            parse = functools.partial(
                self._tokenizer.parse_response, schema=template, prefix="", tools=self._tools
            )
            syntax = CallSyntax(parse, _pattern(own, "close"), own.get("content") == "json")
        return Reading(functools.partial(self._parser, fields), syntax, has_one_call=self._has_one_call)


def _as_text(name: str, field: Mapping[str, Any]) -> dict[str, Any]:
    """Return a field with the same markers, whose text is not parsed. A call keeps its opener."""
    plain = {key: field[key] for key in ("close", "close_pattern") if key in field}
    if name != "tool_calls":
        return (
            plain
            | {key: field[key] for key in ("open", "open_pattern") if key in field}
            | {"transform": "{content}"}
        )
    opener = getattr(_pattern(field, "open"), "pattern", "")
    value = {"opener": "{opener}", "body": "{content}"}
    return plain | {
        "open_pattern": f"(?P<opener>{opener})",
        "content_args": {"strip": False},
        "transform": value,
    }


def _schema(asked: ChatRequest) -> Mapping[str, Any] | None:
    form = asked.response_format
    if form.type != "json_schema":
        if form.json_schema is not None:
            raise BadField("response_format.type", "it takes no schema", remedy="Make it `json_schema`.")
        return {"type": "object"} if form.type == "json_object" else None
    if form.json_schema is None or (schema := form.json_schema.get("schema")) is None:
        field, code = "response_format.json_schema.schema", "missing_required_parameter"
        raise BadField(field, "it is missing", remedy="Send a JSON schema.", code=code)
    return schema


def _literal(spec: Mapping[str, Any], key: str) -> str | None:
    """A response template gives a marker as a text, as a list of texts, or under another key as a pattern."""
    return next(iter(spec[key]), None) if isinstance(spec.get(key), list) else spec.get(key)


def _pattern(spec: Mapping[str, Any], key: str) -> Any:
    texts = [spec[key]] if isinstance(spec.get(key), str) else spec.get(key, ())
    pattern = spec.get(f"{key}_pattern") or "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
    return regex.compile(pattern, regex.DOTALL) if pattern else None
