"""Picks each request's next token, and turns its tokens into text as they come."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.generation.prompting import decode_after

# Enough of the text before a token for it to get its leading space. A character may take four tokens.
_CONTEXT_SIZES = range(4, 8)

_WARPERS: dict[str, Callable[[Any], Any]] = {
    "temperature": lambda value: generation.TemperatureLogitsWarper(float(value)),
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
    "typical_p": generation.TypicalLogitsWarper,
    "epsilon_cutoff": generation.EpsilonLogitsWarper,
    "eta_cutoff": generation.EtaLogitsWarper,
}
# The values at which a setting does nothing, where that is not just 0.
_IDLE = {"repetition_penalty": (0, 1), "top_p": (1,), "typical_p": (1,), "forced_bos_token_id": ()}


@dataclass(frozen=True)
class Sampling:
    """How a request wants its tokens. None stands for the model's own default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Sampler:
    """One request's choice of tokens. It has its own random numbers, so no other request can change them.

    `defaults` is the checkpoint's generation config. `prompt` is what the decoder has before the answer.
    """

    def __init__(self, asked: Sampling, defaults: Mapping[str, Any], prompt: Sequence[int]) -> None:
        self._asked, self._prompt = asked, list(prompt)
        self._generator = torch.Generator()
        self._generator.seed() if asked.seed is None else self._generator.manual_seed(asked.seed)
        by_default = (
            defaults.get("temperature") or 1.0
            if defaults.get("do_sample") or asked.top_p is not None
            else 0.0
        )
        temperature = by_default if asked.temperature is None else asked.temperature
        top_p = defaults.get("top_p") or 1.0 if asked.top_p is None else asked.top_p
        self._is_greedy = temperature < 1e-5 or top_p == 0
        settings = {**defaults, "temperature": temperature, "top_p": top_p}
        makers = _rules(defaults.get("eos_token_id"), len(prompt)) | ({} if self._is_greedy else _WARPERS)
        try:
            self._processors = [
                make(value)
                for name, make in makers.items()
                if (value := settings.get(name)) not in (None, [], *_IDLE.get(name, (0,)))
            ]
        except (TypeError, ValueError) as error:
            raise TrtQuantError(
                f"transformers refuses the model's generation config ({first_line(error)})",
                remedy="Correct it in the checkpoint, and compile that again.",
            ) from error

    def pick(self, logits: Tensor, tokens: Sequence[int]) -> int:
        """Return the token that follows `tokens`, which are the new ones so far."""
        scores, asked = logits.float().cpu().clone()[None], self._asked
        if scores.isnan().any():
            raise ArithmeticError("the model's logits hold NaN")
        if tokens and (asked.presence_penalty or asked.frequency_penalty):
            counts = torch.tensor(tokens).bincount(minlength=scores.shape[1])
            scores -= counts * asked.frequency_penalty + (counts > 0) * asked.presence_penalty
        for process in self._processors:
            scores = process(torch.tensor([[*self._prompt, *tokens]]), scores)
        if self._is_greedy:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


def _rules(ends: Any, start: int) -> dict[str, Callable[[Any], Any]]:
    """Return what makes the processor for each setting, in transformers' order."""
    rules: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": generation.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda value: generation.RepetitionPenaltyLogitsProcessor(float(value)),
        "no_repeat_ngram_size": generation.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda value: generation.NoBadWordsLogitsProcessor(value, ends),
    }
    if ends is not None:
        rules |= {
            "min_length": lambda value: generation.MinLengthLogitsProcessor(value, ends),
            "min_new_tokens": lambda value: generation.MinNewTokensLengthLogitsProcessor(start, value, ends),
            "exponential_decay_length_penalty": lambda value: generation.ExponentialDecayLengthPenalty(
                value, ends, start
            ),
        }
    return rules | {
        "forced_bos_token_id": generation.ForcedBOSTokenLogitsProcessor,
        "suppress_tokens": generation.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda value: generation.SuppressTokensAtBeginLogitsProcessor(value, start),
    }


class TextStream:
    """Decodes tokens as they come. It holds back half a character, and what may become a stop string.

    Attributes:
        has_stopped: Whether the text has reached a stop string, which is left out.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop, self.has_stopped = tokenizer, stop, False
        self._before, self._pending, self._held = self._context(list(prompt)), list[int](), ""

    def add(self, token: int | None, is_last: bool) -> str:
        """Return the text that can now be sent."""
        self._pending += [] if token is None else [token]
        text = decode_after(self._tokenizer, self._before, self._pending) if self._pending else ""
        if text.endswith("\ufffd") and not is_last:
            return ""
        self._before, self._pending = self._context(self._before + self._pending), []
        text = self._held + text
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        end = len(text) - (0 if is_last else max(starts, default=0))
        self._held = text[end:]
        return text[:end]

    def _context(self, tokens: list[int]) -> list[int]:
        """Return the last tokens, from a character's start: one stray byte spoils a whole run of bytes."""
        ends = (tokens[-size:] for size in _CONTEXT_SIZES)
        whole = (end for end in ends if not self._tokenizer.decode(end).startswith("\ufffd"))
        return next(whole, tokens[-_CONTEXT_SIZES[0] :])
