"""Constrained decoding: grammars in llguidance's Lark syntax, and the matchers that follow them."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trt_quant.common.installed import require_packages
from trt_quant.common.text import first_line
from trt_quant.serving.errors import BadField

# Compiling this much takes about half a second.
_MOST_CHARACTERS = 2**17
_ANY = "/(?s:.*)/"
_NO_END = "<|no end|>"
# As `json.dumps` writes. With free white space, a model may write nothing else until its length runs out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else a schema's fixed text must come in its usual tokens, which fails where it spells an added one.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class Constraint(NamedTuple):
    """llguidance's matcher for a grammar, and the request's field that asked for it."""

    matcher: Any
    field: str

    def copy(self) -> Constraint:
        return Constraint(self.matcher.deep_copy(), self.field)


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return an expression for the JSON that fits a schema. Its ``$ref`` stay relative to that schema."""
    text = json.dumps({**schema, "x-guidance": _SPACING})
    return f"%json {json.dumps(json.loads(text, object_hook=_with_inclusive_bounds))}"


def _with_inclusive_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance allows an exclusive bound that is whole, if the other bound is less than 1 away."""
    low, high = (schema.get(f"exclusive{key.title()}", schema.get(key)) for key in ("minimum", "maximum"))
    if isinstance(low, int | float) and isinstance(high, int | float) and -(2**53) < low < high < low + 1:
        for key, bound in (("minimum", low + (high - low) / 1e6), ("maximum", high - (high - low) / 1e6)):
            if f"exclusive{key.title()}" in schema:
                schema.setdefault(key, round(bound, 12))
    return schema


def text_rule(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Grammars:
    """Makes matchers for one model, which has `width` logits and ends an answer with any of `ends`."""

    def __init__(self, tokenizer: Any, width: int, ends: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, sorted(ends)
        self._width = max(width, max(tokenizer.get_vocab().values()) + 1)

    @functools.cached_property
    def vocabulary(self) -> Any:
        """llguidance's tokenizer, which takes a second to make. It raises `ValueError` for some kinds."""
        require_packages("llguidance", task="constrained decoding", extra="serve")
        from llguidance import LLTokenizer

        backend = copy.deepcopy(self._tokenizer.backend_tokenizer)
        # It needs an end token that the tokenizer has. With none, it would take the first token for one.
        if not (ends := [token for token in self._ends if backend.id_to_token(token)]):
            backend.add_special_tokens([_NO_END])
            ends = [backend.token_to_id(_NO_END)]
        return LLTokenizer(backend.to_str(), self._width + 1, ends)

    def check(self, field: str) -> None:
        try:
            self.vocabulary  # noqa: B018
        except ValueError as error:
            raise BadField.unsupported(
                field, f"llguidance can't read this model's tokenizer ({first_line(error):.100})"
            ) from error

    def marker_rule(self, marker: str) -> str:
        """Return an expression for a text that may have special tokens, which no string matches."""
        vocabulary, parts = self.vocabulary, []
        tokens = self._tokenizer(marker, add_special_tokens=False).input_ids
        for token in filter(vocabulary.is_special_token, tokens):
            before, _, marker = marker.partition(self._tokenizer.convert_ids_to_tokens(token))
            parts += [before and text_rule(before), f"<[{token}]>"]
        return " ".join(filter(None, [*parts, marker and text_rule(marker)]))

    def until_rules(self, name: str, marker: str, without: str | None = None) -> list[str]:
        """Return the rule `name` for a text and then the marker, and ``NAME`` for a text without it."""

        # A parser sees only text, so the model must not spell a special token in ordinary ones.
        def lacking(text: str | None) -> str:
            return f" & ~({_ANY} {text_rule(text)} {_ANY})" if text else ""

        free, end = name.upper(), self.marker_rule(marker)
        rules = [f"{free}: {_ANY}{lacking(marker)}{lacking(without)}"]
        if end == text_rule(marker):
            return [*rules, f"{free}_ALL: ({_ANY} {end}){lacking(without)}", f"{name}[lazy]: {free}_ALL"]
        head, _, rest = end.partition("<[")
        return [*rules, f"{free}_HEAD: {free} {head}", f"{name}: {free}_HEAD <[{rest}"]

    def constraint(self, rules: Collection[str], field: str) -> Constraint:
        """Return one that follows the rule ``start``, or refuse the request's `field`."""
        self.check(field)
        if sum(map(len, rules)) > _MOST_CHARACTERS:
            raise schema_error(field, f"it has more than {_MOST_CHARACTERS} characters in all")
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, "\n".join([_NO_FORCING, *rules]), log_level=0, limits=limits)
        # A warning tells of a keyword that would not be enforced.
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
            raise schema_error(field, problem)
        return Constraint(matcher, field)


def schema_error(field: str, problem: str) -> BadField:
    cause = problem.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    # What follows is advice on llguidance's own options, which no client can set.
    cause = cause.partition(". Enable")[0]
    return BadField(field, f"its schema can't be enforced ({cause:.200})", remedy="Simplify the schema.")
