"""One sequence that a server generates, and the checks of a request that come before it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trt_quant.errors import TrtQuantError
from trt_quant.generation import prompting
from trt_quant.generation.encoding import Encoded, encode_prompts
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving.errors import BadField
from trt_quant.serving.grammars import Constraint, Grammars, schema_error
from trt_quant.serving.rules import warn_of_unserved
from trt_quant.serving.sampling import Sampler, Sampling, Score
from trt_quant.serving.text_stream import TextStream

# About twice what prose has for each token, so that a prompt that fits is seldom tokenized twice.
_CHARACTERS = 8
# Cutting a text changes only its last few tokens.
_CUT_TOKENS = 64


class Piece(NamedTuple):
    """What a step added to an answer. `finish` is "stop", "length" or "error" on the last one.

    Attributes:
        score: That of the step's token, if the request asks for them.
        is_end: Whether that token ends the answer, and so is no part of its text.
        ending: The text of that end token, or the stop string that was reached.
        offset: How many characters the answer had before that token.
        refusal: The error, if the request is at fault.
    """

    text: str
    finish: str | None = None
    score: Score | None = None
    is_end: bool = False
    ending: str = ""
    offset: int = 0
    refusal: BadField | None = None


@dataclass(frozen=True)
class Prompt:
    """What a job continues.

    Attributes:
        field: The request's field that it came from, for errors.
        is_chat: Whether the tokenizer's own end token ends the answer too.
        is_scored: Whether its own tokens get scores.
        markers: The special tokens that the answer's text keeps, for a parser.
    """

    encoded: Encoded
    field: str = "prompt"
    is_chat: bool = False
    is_scored: bool = False
    markers: frozenset[int] = frozenset()
    constraint: Constraint | None = None


@dataclass(eq=False)
class Job:
    """The scheduler's thread fills it in, and calls `emit`. Any thread may set `is_cancelled`.

    Attributes:
        reused: How many of the prompt's tokens the KV cache had already.
        prompt_scores: Those of all the prompt's tokens but the first, once there is a piece.
        first_token_time: By `time.perf_counter`.
    """

    prompt: Prompt
    sampler: Sampler
    text: TextStream
    max_tokens: int
    ends: frozenset[int]
    emit: Callable[[Piece], None]
    tokens: list[int] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    reused: int = 0
    first_token_time: float | None = None
    is_cancelled: bool = False

    def add(self, token: int, score: Score | None) -> Piece:
        """Take the token that was sampled, and return what it adds."""
        self.first_token_time = self.first_token_time or time.perf_counter()
        self.tokens.append(token)
        is_over = is_end = token in self.ends
        if (constraint := self.sampler.constraint) is not None:
            # Only the grammar ends its answer: an end token may be ordinary text.
            matcher = constraint.matcher
            is_end &= matcher.is_accepting()
            if not matcher.consume_token(token):
                return Piece("", "error", refusal=schema_error(constraint.field, matcher.get_error()))
            is_over = is_end or matcher.is_stopped()
        finish = "stop" if is_over else "length" if len(self.tokens) == self.max_tokens else None
        offset, text = self.text.length, self.text.add(None if is_end else token, is_last=finish is not None)
        ending = self.text.stopped_at or (self.text.spelling_of(token) if is_end else "")
        return Piece(text, "stop" if ending else finish, score, is_end, ending, offset)


def check_servable(runner: LanguageModelRunner) -> None:
    if runner.tokenizer is None or "input_features" in runner.encoder_specs:
        raise TrtQuantError(
            "it takes sounds, and this server only texts" if runner.tokenizer else "it has no tokenizer",
            where=runner.artifact.file_name,
            remedy="Compile a checkpoint of a text model that has a tokenizer, or package it for TorchServe.",
        )


class JobMaker:
    """Makes the jobs of one model, and refuses what does not fit it. Any thread may use it."""

    def __init__(self, runner: LanguageModelRunner, device: torch.device) -> None:
        check_servable(runner)
        self.runner, self._device, self._defaults = runner, device, runner.description.generation_config
        warn_of_unserved(self._defaults)
        ends, tokenizer = self._defaults.get("eos_token_id"), runner.tokenizer
        self._ends: frozenset[Any] = frozenset(ends if isinstance(ends, list) else [ends]) - {None}
        self._chat_ends = self._ends | {tokenizer.eos_token_id} - {None}
        added = tokenizer.added_tokens_decoder
        self.special: Mapping[int, str] = {id: one.content for id, one in added.items() if one.special}
        known = range(runner.description.vocabulary)
        self.grammars = Grammars(tokenizer, len(known), [id for id in self._chat_ends if id in known])
        source = runner.encoder_specs.get("input_ids")
        self.longest_prompt = source.max_shape[1] if source else runner.max_length

    def encode(self, prompt: Any, field: str = "prompt", chat: bool = False, /, **variables: Any) -> Encoded:
        """`prompt` is a text, token ids or a conversation, and `variables` are for a chat template."""
        runner = self.runner
        if isinstance(prompt, str):
            prompting.check_text(prompt)
            self.check_length(prompt, field)
        elif len(prompt) <= self.longest_prompt and not chat:
            self._check_tokens(prompt, field)
        try:
            (encoded,) = encode_prompts(runner, lambda: runner.tokenizer, [prompt], chat, (), variables)
        except TrtQuantError as error:
            raise BadField(field, error.cause, remedy=error.remedy) from error
        return encoded

    def check_length(self, text: str, field: str) -> None:
        """Refuse a text that is far too long, by its beginning. Tokenizing a megabyte takes a second."""
        size = _CHARACTERS * (self.longest_prompt + _CUT_TOKENS)
        while size < len(text):
            count = len(self.runner.tokenizer(text[:size]).input_ids) - _CUT_TOKENS
            if count > self.longest_prompt:
                raise self._too_long(field, f"over {count} tokens")
            size *= 4

    def _too_long(self, field: str, amount: str) -> BadField:
        cause = f"{amount} exceed the length of {self.longest_prompt}"
        return BadField(field, cause, remedy="Shorten the prompt.", code="context_length_exceeded")

    def make(self, prompt: Prompt, asked: Sampling, emit: Callable[[Piece], None]) -> Job:
        runner, ids, constraint = self.runner, prompt.encoded.ids, prompt.constraint
        room = self.room(prompt, asked.max_tokens)
        self._check_tokens(ids, prompt.field)
        self._check_tokens(asked.logit_bias, "logit_bias")
        if constraint and asked.ignore_eos:
            cause = f"the grammar of {constraint.field} ends the answer"
            raise BadField("ignore_eos", cause, remedy="Leave one of them out.")
        before = [] if runner.encoder_specs else ids
        start = before or [prompting.start_token(runner)]
        sampler = Sampler(
            asked, self._defaults, start, ids, self._device, constraint.copy() if constraint else None
        )
        shown = {id for id, text in self.special.items() if any(text in stop for stop in asked.stop)}
        # A chat's answer is a text of its own, so its first word has no space before it.
        context = [] if prompt.is_chat else before
        text = TextStream(runner.tokenizer, context, asked.stop, shown | prompt.markers, bool(constraint))
        ends = self._chat_ends if prompt.is_chat or constraint else self._ends
        count = room if asked.max_tokens is None else asked.max_tokens
        return Job(prompt, sampler, text, count, frozenset() if asked.ignore_eos else ends, emit)

    def _check_tokens(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.runner.description.vocabulary:
            cause = f"it has a token outside the vocabulary of {self.runner.description.vocabulary}"
            raise BadField(field, cause, remedy="Use the model's own tokenizer.")

    def room(self, prompt: Prompt, max_tokens: int | None, field: str = "max_tokens") -> int:
        """Return how many tokens can follow the prompt, which must be as many as were asked for."""
        runner, count = self.runner, len(prompt.encoded.ids)
        wanted = 1 if max_tokens is None else max_tokens
        if not count:
            raise BadField(prompt.field, "it is empty", remedy="Send at least one token.")
        if count > self.longest_prompt:
            raise self._too_long(prompt.field, f"its {count} tokens")
        if runner.encoder_specs and prompt.is_scored:
            raise BadField("echo", "an encoder's tokens have no probabilities", remedy="Leave it out.")
        limit, switch = runner.max_length, runner.description.rotary_switch
        used = 1 if runner.encoder_specs else count
        # A row is prefilled again at the switch, from its tokens alone.
        if prompt.encoded.images and runner.description.refills_at_switch and switch and count <= switch:
            limit = switch + 1
        if used + wanted > limit:
            raise BadField(
                prompt.field if max_tokens is None else field,
                f"a prompt of {count} tokens and {wanted} new ones exceed the length of {limit}",
                remedy="Shorten the prompt, or ask for fewer tokens.",
                code="context_length_exceeded",
            )
        return limit - used
