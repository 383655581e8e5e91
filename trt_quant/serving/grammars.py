"""Constrained decoding: grammars in llguidance's Lark syntax, and the matchers that follow them."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

from trt_quant.common.installed import require_packages
from trt_quant.common.text import first_line
from trt_quant.serving.errors import BadField

ANY_TEXT = "/(?s:.*)/"

# As `json.dumps` writes. With free white space, a model may write nothing else until its length runs out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else a schema's fixed text must come in its usual tokens, which fails where it spells an added one.
_NO_FORCING = '%llguidance {"no_forcing": true}'


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return an expression for the JSON that fits a schema. Its ``$ref`` stay relative to that schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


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

        return LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), self._width, self._ends or None)

    def check(self, field: str) -> None:
        try:
            self.vocabulary  # noqa: B018
        except ValueError as error:
            raise BadField(
                field,
                f"llguidance can't read this model's tokenizer ({first_line(error):.100})",
                remedy="Leave it out.",
                code="unsupported_parameter",
            ) from error

    def marker_rule(self, marker: str) -> str:
        """Return an expression for a text that may have special tokens, which no string matches."""
        vocabulary, parts = self.vocabulary, []
        tokens = self._tokenizer(marker, add_special_tokens=False).input_ids
        for token in filter(vocabulary.is_special_token, tokens):
            before, _, marker = marker.partition(self._tokenizer.convert_ids_to_tokens(token))
            parts += [before and text_rule(before), f"<[{token}]>"]
        return " ".join(filter(None, [*parts, marker and text_rule(marker)]))

    def until_rule(self, name: str, marker: str) -> str:
        """Return a rule for any text up to the marker, with it."""
        end = self.marker_rule(marker)
        return f"{name}{'[lazy]' * (end == text_rule(marker))}: {ANY_TEXT} {end}"

    def matcher(self, rules: Collection[str], field: str) -> Any:
        """Return a matcher for the rule ``start``, or refuse the request's `field`."""
        self.check(field)
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, "\n".join([_NO_FORCING, *rules]), log_level=0, limits=limits)
        # A warning tells of a keyword that would not be enforced.
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
            raise schema_error(field, problem)
        return matcher


def schema_error(field: str, problem: str) -> BadField:
    cause = problem.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    return BadField(field, f"its schema can't be enforced ({cause:.200})", remedy="Simplify the schema.")
