"""Reads the inputs of a generation request to Triton."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from trt_quant.serving.errors import BadField
from trt_quant.serving.grammars import json_rule
from trt_quant.serving.jobs import JobMaker, Prompt
from trt_quant.serving.sampling import RANGES, Sampling

_LONGEST_TEXT = 2**20
_RANGES = RANGES | {"max_tokens": (1, 2**31 - 1), "temperature": (0, sys.float_info.max)}


def read_options(jobs: JobMaker, given: Mapping[str, Any]) -> tuple[Prompt, Sampling]:
    """`given` has the value of each input that was sent, with bytes for a text."""
    for name, value in given.items():
        if isinstance(value, bytes) and len(value) > _LONGEST_TEXT:
            raise BadField(name, f"it has more than {_LONGEST_TEXT} bytes", remedy="Shorten it.")
    numbers = {name: _within(name, given[name]) for name in _RANGES.keys() & given.keys() - {"logit_bias"}}
    stop = given.get("stop", b"").decode(errors="replace")
    if len(stop) > 256:
        raise BadField("stop", "it has more than 256 characters", remedy="Shorten it.")
    sampling = Sampling(
        **numbers,
        stop=(stop,) if stop else (),
        logit_bias=_biases(_json_object(given, "logit_bias") or {}),
        ignore_eos=bool(given.get("ignore_eos")),
        logprobs=0 if given.get("logprobs") else None,
    )
    constraint, is_chat = None, bool(given.get("chat"))
    if (schema := _json_object(given, "json_schema")) is not None:
        constraint = jobs.grammars.constraint([f"start: {json_rule(schema)}"], "json_schema")
    encoded = jobs.encode(given["text_input"].decode(errors="surrogateescape"), "text_input", is_chat)
    return Prompt(encoded, "text_input", is_chat, constraint=constraint), sampling


def _within(name: str, value: Any) -> Any:
    least, most = _RANGES[name]
    # Triton passes FP32, which may round a bound outwards.
    if not least - 1e-7 * (least > 0) <= value <= most:
        raise BadField(name, f"{value} is out of range", remedy=f"Give a number from {least} to {most}.")
    return value


def _json_object(given: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    if not given.get(name):
        return None
    try:
        found = json.loads(given[name])
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise BadField(name, "it is not the text of a JSON object", remedy="Send one as a string.")
    return found


def _biases(given: Mapping[str, Any]) -> dict[int, float]:
    try:
        return {int(token): _within("logit_bias", bias) for token, bias in given.items()}
    except (TypeError, ValueError):
        raise BadField("logit_bias", "it can't be read", remedy="Map token ids to numbers.") from None
