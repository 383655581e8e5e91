"""transformers' logits processors for the rarer keys of a generation config, which no request can set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import generation

from trt_quant.common.gpu import CPU
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.generation.sampling import warn_of_ignored

Makers = dict[str, Callable[[Any], Any]]

# The values at which a setting does nothing, where that is not just 0.
_IDLE = {"encoder_repetition_penalty": (0, 1), "typical_p": (1,), "forced_bos_token_id": ()}
# What `sampling` applies itself. Renormalizing changes no token.
_OWN = ("do_sample", "eos_token_id", "renormalize_logits", "repetition_penalty", "temperature")
_OWN_CUTS = ("top_k", "top_p", "min_p")


class Rules(NamedTuple):
    """The processors, by their places in transformers' order. The cuts are top-k, top-p and min-p."""

    before_repetition: list[Any]
    after_repetition: list[Any]
    before_cuts: list[Any]
    after_cuts: list[Any]


def make_rules(settings: Mapping[str, Any], start: int, source: Sequence[int], device: torch.device) -> Rules:
    """The answer begins after `start` tokens of the decoder. `source` is what an encoder has read."""

    def made(makers: Makers) -> list[Any]:
        values = ((make, settings.get(name), _IDLE.get(name, (0,))) for name, make in makers.items())
        return [make(value) for make, value, idle in values if value not in (None, [], *idle)]

    try:
        return Rules(*map(made, _makers(settings, start, source, device)))
    except (TypeError, ValueError) as error:
        raise TrtQuantError(
            f"transformers refuses the model's generation config ({first_line(error)})",
            remedy="Correct it in the checkpoint, and compile that again.",
        ) from error


def warn_of_unserved(defaults: Mapping[str, Any]) -> None:
    """Name the keys of the checkpoint's generation config that the server does not apply."""
    rules = [name for makers in _makers({"eos_token_id": 0}, 1, [0], CPU) for name in makers]
    warn_of_ignored(defaults, [*rules, *_OWN, *_OWN_CUTS], "the server")


def _makers(settings: Mapping[str, Any], start: int, source: Sequence[int], device: Any) -> list[Makers]:
    ends = settings.get("eos_token_id")

    def read() -> torch.Tensor:
        return torch.tensor([source], device=device)

    first: Makers = {
        "sequence_bias": generation.SequenceBiasLogitsProcessor,
        "encoder_repetition_penalty": lambda value: generation.EncoderRepetitionPenaltyLogitsProcessor(
            float(value), read()
        ),
    }
    second: Makers = {
        "no_repeat_ngram_size": generation.NoRepeatNGramLogitsProcessor,
        "encoder_no_repeat_ngram_size": lambda size: generation.EncoderNoRepeatNGramLogitsProcessor(
            size, read()
        ),
        "bad_words_ids": lambda value: generation.NoBadWordsLogitsProcessor(value, ends),
    }
    if ends is not None:
        if settings.get("min_new_tokens") is None:
            second["min_length"] = lambda value: generation.MinLengthLogitsProcessor(value, ends, device)
        second |= {
            "min_new_tokens": lambda value: generation.MinNewTokensLengthLogitsProcessor(
                start, value, ends, device
            ),
            "exponential_decay_length_penalty": lambda value: generation.ExponentialDecayLengthPenalty(
                value, ends, start
            ),
        }
    # A forced token is not the beginning.
    begin = start + (start == 1 and settings.get("forced_bos_token_id") is not None)
    second |= {
        "forced_bos_token_id": generation.ForcedBOSTokenLogitsProcessor,
        "suppress_tokens": lambda value: generation.SuppressTokensLogitsProcessor(value, device),
        "begin_suppress_tokens": lambda value: generation.SuppressTokensAtBeginLogitsProcessor(
            value, begin, device
        ),
    }
    last: Makers = {
        "typical_p": generation.TypicalLogitsWarper,
        "epsilon_cutoff": generation.EpsilonLogitsWarper,
        "eta_cutoff": lambda value: generation.EtaLogitsWarper(value, device=device),
    }
    return [first, second, {"top_h": generation.TopHLogitsWarper}, last]
