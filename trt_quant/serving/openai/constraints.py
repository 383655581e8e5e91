"""Decides what a chat's answer may be, as a grammar, and how it is then read.

A call that a grammar holds to its schema is JSON, whatever the model's own syntax, since only then do the
schema's rules apply as written.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trt_quant.serving.errors import BadField
from trt_quant.serving.grammars import Constraint, Grammars, json_rule, text_rule
from trt_quant.serving.openai.markers import Fields, Markers
from trt_quant.serving.openai.replies import CALL, CONSTRAINED_CALLS, Reading
from trt_quant.serving.openai.schemas import ChatRequest, Tool

_SPACE = r"/[ \n]{1,4}/?"
_JSON_START = r'(?=[-\d"\[{tfn])'
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class _Form(NamedTuple):
    """An expression for the answer, the rules that it names, and the parser's fields that read it."""

    answer: str
    rules: list[str]
    fields: Fields


def answer_form(
    asked: ChatRequest, grammars: Grammars, markers: Markers, shows_tools: bool
) -> tuple[Constraint | None, Reading]:
    """Return no constraint if the model is free. `shows_tools` is whether its prompt has them."""
    tools, schema, has_one_call = _callable_tools(asked), _asked_schema(asked), not asked.parallel_tool_calls
    if asked.reasoning_effort == "none" and markers.is_reasoning:
        raise BadField.unsupported("reasoning_effort", "the model's chat template makes it reason")
    may_choose = bool(tools) and asked.tool_choice == "auto"
    if may_choose and not (shows_tools and "tool_calls" in markers.fields):
        raise BadField.unsupported(
            "tools",
            f"the model's tokenizer has no {'response' if shows_tools else 'chat'} template for tool calls",
            "Require a call with `tool_choice`, or compile the model with such a template.",
        )
    must_call = bool(tools) and not may_choose
    if not must_call and schema is None and not any(tool["function"].get("strict") for tool in tools):
        fields = {name: one for name, one in markers.fields.items() if tools or name != "tool_calls"}
        return None, markers.reading(fields, tools, has_one_call) if fields else Reading()
    field = "tools" if must_call or schema is None else "response_format"
    grammars.check(field)
    if must_call:
        more = "" if has_one_call or asked.tool_choice != "required" else '(", " call)*'
        form = _Form(f'"[" call {more} "]"', _call_rules(tools), {CONSTRAINED_CALLS: {"open": "["}})
    else:
        form = _content_or_call(schema, tools, grammars, markers, field)
    answer, rules, own = _after_reasoning(form, grammars, markers, field)
    return grammars.constraint([f"start: {answer}", *rules], field), markers.constrained_reading(own)


def _callable_tools(asked: ChatRequest) -> list[Tool]:
    if len({tool["function"]["name"] for tool in asked.tools}) < len(asked.tools):
        raise BadField("tools", "two of them have the same name", remedy="Give each its own.")
    if isinstance(choice := asked.tool_choice, str):
        tools = [] if choice == "none" else asked.tools
    else:
        tools = [tool for tool in asked.tools if tool["function"]["name"] == choice["function"]["name"]]
    if not tools and choice not in ("none", "auto"):
        raise BadField("tool_choice", "`tools` has no such tool", remedy="Name one of them, or leave it out.")
    return tools


def _asked_schema(asked: ChatRequest) -> Mapping[str, Any] | None:
    form = asked.response_format
    if form.type != "json_schema":
        if form.json_schema is not None:
            raise BadField("response_format.type", "it takes no schema", remedy="Make it `json_schema`.")
        return {"type": "object"} if form.type == "json_object" else None
    if form.json_schema is None or (schema := form.json_schema.get("schema")) is None:
        raise BadField.missing("response_format.json_schema.schema")
    return schema


def _content_or_call(
    schema: Mapping[str, Any] | None, tools: Sequence[Tool], grammars: Grammars, markers: Markers, field: str
) -> _Form:
    """A call takes the place of JSON for the schema. With no schema, it may end any text."""
    content = {"content": {} if schema is None else {"open_pattern": _JSON_START}}
    rules = [f"content: {'OPENER' if schema is None else json_rule(schema)}"]
    if not tools:
        return _Form("content", rules, content)
    if (opener := markers.call_opener()) is None:
        raise BadField.unsupported(
            field,
            "no token marks this model's calls, so no schema can be enforced while it may choose to call",
            "Require a call with `tool_choice`, or send tools without `strict` and `response_format`.",
        )
    opening = "opener" if schema is None else grammars.marker_rule(opener)
    # The parser would take reasoning to begin anywhere, and a call after that for a part of it.
    rules += grammars.until_rules("opener", opener, without=markers.of_reasoning("open"))
    rules += _call_rules(tools, only_strict=True)
    return _Form(
        f"(content | {opening} {_SPACE} call)", rules, {**content, CONSTRAINED_CALLS: {"open": opener}}
    )


def _call_rules(tools: Sequence[Tool], only_strict: bool = False) -> list[str]:
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(tools)))}"]
    for index, function in enumerate(tool["function"] for tool in tools):
        head = text_rule(f"{CALL[0]}{json.dumps(function['name'])}{CALL[1]}")
        is_held = function.get("strict") or not only_strict
        schema = {"type": "object"} | ((function.get("parameters") or _NO_ARGUMENTS) if is_held else {})
        rules.append(f"call_{index}: {head} {json_rule(schema)} {text_rule(CALL[2])}")
    return rules


def _after_reasoning(form: _Form, grammars: Grammars, markers: Markers, field: str) -> _Form:
    """Let the model end the reasoning that its prompt opens, or else begin one if it likes."""
    opener, closer = map(markers.of_reasoning, ("open", "close"))
    if markers.is_reasoning and closer:
        reasoning = f"reasoning {_SPACE}"
    elif markers.is_reasoning:
        cause = "the model's response template does not spell out where its reasoning ends"
        raise BadField.unsupported(field, cause, "Turn reasoning off.")
    elif opener and closer and not markers.has_reasoned:
        reasoning = f"({grammars.marker_rule(opener)} reasoning {_SPACE})?"
    else:
        return form
    rules = [*form.rules, *grammars.until_rules("reasoning", closer)]
    return _Form(f"{reasoning} {form.answer}", rules, {**markers.reasoning, **form.fields})
