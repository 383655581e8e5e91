"""Samples the next token of all rows at once, on the device of their logits."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trt_quant.common.gpu import CPU
from trt_quant.errors import TrtQuantError
from trt_quant.generation import finite
from trt_quant.generation.sampling import merge_with_defaults
from trt_quant.serving.errors import BadField
from trt_quant.serving.grammars import Constraint
from trt_quant.serving.rules import make_rules

RANGES = {
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**63 - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logit_bias": (-100, 100),
}
"""What every server takes of the fields of `Sampling`."""

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# transformers samples among this many tokens, unless a checkpoint says otherwise.
_TOP_K = 50
# Dividing by a smaller temperature would overflow.
_COLDEST = 1e-5
# JSON has no infinity. This is OpenAI's figure for a token that can't occur.
_IMPOSSIBLE = -9999.0


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. None means the model's default, and a `top_k` below 1 means all.

    Attributes:
        logprobs: If set, tokens are scored, each with this many of the likeliest for its place.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    logprobs: int | None = None


class Score(NamedTuple):
    """A token's log-probability under the model, before any sampling parameter, and the likeliest tokens'."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    """What one sequence is sampled by. It has its own random numbers, so that others can't affect it.

    `defaults` is the checkpoint's generation config. `prompt` is what the decoder has before the answer,
    and `source` what an encoder has read.

    Attributes:
        constraint: Its own, if the answer must fit a grammar.
    """

    def __init__(
        self,
        asked: Sampling,
        defaults: Mapping[str, Any],
        prompt: Sequence[int],
        source: Sequence[int] = (),
        device: torch.device = CPU,
        constraint: Constraint | None = None,
    ) -> None:
        settings = merge_with_defaults(defaults, {name: getattr(asked, name) for name in _SETTINGS})
        temperature, self.top_p = settings.get("temperature", 1.0), settings.get("top_p", 1.0)
        self.is_greedy = not settings.get("do_sample") or temperature < _COLDEST or self.top_p == 0
        self.temperature, self.min_p = float(temperature), settings.get("min_p", 0.0)
        self.top_k, self.repetition_penalty = (
            settings.get("top_k", _TOP_K),
            settings.get("repetition_penalty") or 1,
        )
        self.asked, self.constraint = asked, constraint
        # A number as the seed would lose its sign.
        self.random = random.Random(None if asked.seed is None else str(asked.seed))
        self.rules = make_rules(settings, len(prompt), source or prompt, device)
        self.history, self.prompt_length = torch.tensor(prompt), len(prompt)
        self.biased = torch.tensor(list(asked.logit_bias), dtype=torch.int64)
        self.biases = torch.tensor(list(asked.logit_bias.values()), dtype=torch.float32)


def sample(logits: Tensor, samplers: Sequence[Sampler]) -> list[int | TrtQuantError]:
    """Return each row's next token, or why it has none. Only those come back from the device."""
    scores = logits.to(torch.float32, copy=True)
    _penalize(scores, samplers)
    _constrain(scores, samplers)
    model_ok, has_choice = (one.amax(-1).isfinite() for one in (logits, scores))
    # A NaN could give an index that is out of range, which would end the process's use of CUDA.
    scores.masked_fill_(~has_choice[:, None], 0)
    tokens = scores.argmax(-1)
    if warm := [row for row, one in enumerate(samplers) if not one.is_greedy]:
        rows, own = torch.tensor(warm).to(scores.device), [samplers[row] for row in warm]
        tokens[rows] = _draw(warp(scores[rows], own), own)
    found: list[int | TrtQuantError] = []
    for one, (token, *checks) in zip(
        samplers, torch.stack([tokens, model_ok, has_choice], 1).tolist(), strict=True
    ):
        one.history = torch.cat([one.history, torch.tensor([token])])
        found.append(token if all(checks) else _no_choice(one) if checks[0] else finite.model_error())
    return found


def _no_choice(sampler: Sampler) -> TrtQuantError:
    if sampler.constraint is None:
        return finite.sampling_error()
    cause = "the model's generation config bans every token that its grammar allows"
    return BadField(
        sampler.constraint.field, cause, remedy="Leave it out, or compile the model without the ban."
    )


def asked_scores(logits: Tensor, samplers: Sequence[Sampler], tokens: Sequence[Any]) -> dict[int, Score]:
    """Score the result of `sample`, in the rows that ask for it."""
    counts = {
        row: one.asked.logprobs
        for row, one in enumerate(samplers)
        if one.asked.logprobs is not None and isinstance(tokens[row], int)
    }
    if not counts:
        return {}
    found = score(logits[list(counts)], [tokens[row] for row in counts], max(counts.values()))
    return {row: one._replace(top=one.top[: counts[row]]) for row, one in zip(counts, found, strict=True)}


def score(logits: Tensor, tokens: Sequence[int], count: int) -> list[Score]:
    """Score one token for each row of the logits, with the `count` likeliest."""
    logprobs = logits.float().log_softmax(-1).clamp(min=_IMPOSSIBLE)
    own = logprobs.gather(1, torch.tensor(tokens)[:, None].to(logits.device))[:, 0]
    values, likeliest = logprobs.topk(min(count, logits.shape[1]))
    if not own.isfinite().all():
        raise finite.model_error()
    tops = (list(zip(*pair, strict=True)) for pair in zip(likeliest.tolist(), values.tolist(), strict=True))
    return [Score(*one) for one in zip(tokens, own.tolist(), tops, strict=True)]


def _penalize(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    """It touches only the scores of the tokens that each row names."""
    width = scores.shape[1]

    def padded(lists: list[Tensor], value: int) -> Tensor:
        return pad_sequence(lists, batch_first=True, padding_value=value).to(scores.device)

    if any(one.asked.logit_bias for one in samplers):
        tokens = padded([one.biased for one in samplers], width)
        amounts = padded([one.biases for one in samplers], 0).where(tokens < width, 0)
        scores.scatter_add_(1, tokens.clamp(max=width - 1), amounts)
    penalties = [(one.asked.frequency_penalty, one.asked.presence_penalty) for one in samplers]
    if any(map(any, penalties)):
        tallies = [one.history[one.prompt_length :].unique(return_counts=True) for one in samplers]
        tokens, counts = (padded(list(side), 0) for side in zip(*tallies, strict=True))
        frequency, presence = _columns(penalties, scores)
        scores.scatter_add_(1, tokens, -counts * frequency - (counts > 0) * presence)
    _apply(scores, samplers, "before_repetition")
    if any(one.repetition_penalty != 1 for one in samplers):
        (penalty,) = _columns([[one.repetition_penalty] for one in samplers], scores)
        # Padding, and a token that has no logit, stand for one that the row does have.
        tokens = padded([one.history for one in samplers], width)
        tokens = tokens.where(tokens < width, tokens.amin(1, keepdim=True).clamp(max=width - 1))
        seen = scores.gather(1, tokens)
        scores.scatter_(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
    _apply(scores, samplers, "after_repetition")


def _constrain(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    matchers = {row: one.constraint.matcher for row, one in enumerate(samplers) if one.constraint}
    if not matchers:
        return
    width, device = scores.shape[1], scores.device
    masks = bytearray().join(one.compute_bitmask().ljust(width // 8 + 1, b"\0") for one in matchers.values())
    packed = torch.frombuffer(masks, dtype=torch.uint8).view(len(matchers), -1, 1).to(device)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
    rows = torch.tensor(list(matchers)).to(device)
    scores[rows] = scores[rows].masked_fill_(bits.flatten(1)[:, :width] == 0, -math.inf)


def warp(scores: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Apply each row's temperature and cuts. A cut keeps all tokens that tie with the last one it keeps."""
    width = scores.shape[1]
    counts = [min(one.top_k, width) if one.top_k > 0 else width for one in samplers]
    settings = [(one.temperature, one.top_p, one.min_p, k) for one, k in zip(samplers, counts, strict=True)]
    temperature, top_p, min_p, top_k = _columns(settings, scores)
    scores = scores / temperature
    _apply(scores, samplers, "before_cuts")
    # Only as much is sorted as some row needs.
    needed = [count for one, count in zip(samplers, counts, strict=True) if count < width or one.top_p < 1]
    top = scores.topk(max(needed, default=1)).values
    kth = top.gather(1, top_k.long().clamp(max=top.shape[1]) - 1).where(top_k < width, -math.inf)
    scores.masked_fill_(scores < kth, -math.inf)
    probabilities = (top - scores.logsumexp(1, keepdim=True)).exp()
    is_inside = (probabilities.cumsum(1) - probabilities < top_p) | (top == top[:, :1])
    nucleus = top.where(is_inside, math.inf).amin(1, keepdim=True).where(top_p < 1, -math.inf)
    scores.masked_fill_(scores < nucleus.maximum(top[:, :1] + min_p.log()), -math.inf)
    _apply(scores, samplers, "after_cuts")
    return scores


def _draw(scores: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    # The sums are of integers. A GPU's running sum of floats may step up at a token that has no weight.
    sums = scores.softmax(1).mul_(2**52).long().cumsum_(1)
    shares = torch.tensor([[one.random.random()] for one in samplers], dtype=torch.float64).to(sums.device)
    total = sums[:, -1:]
    return torch.searchsorted(sums, (shares * total).long().minimum(total - 1), right=True)[:, 0]


def _columns(rows: Sequence[Sequence[float]], like: Tensor) -> tuple[Tensor, ...]:
    return torch.tensor(rows, dtype=like.dtype).to(like.device).split(1, 1)


def _apply(scores: Tensor, samplers: Sequence[Sampler], place: str) -> None:
    """Run the checkpoint's own rules. They take one length for all rows, so each row goes alone."""
    for row, one in enumerate(samplers):
        for process in getattr(one.rules, place):
            scores[row] = process(one.history[None].to(scores.device), scores[row : row + 1])[0]
