"""Sampling settings for `generate` and the servers: a request's options over the checkpoint's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from trt_quant.common.text import did_you_mean
from trt_quant.errors import TrtQuantError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# An allow-list: other options swap the cache, or fetch code from the Hub.
_SETTINGS = (
    *_SAMPLING,
    *("do_sample", "num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *("max_new_tokens", "min_new_tokens", "min_length", "max_time", "stop_strings"),
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("renormalize_logits", "remove_invalid_values"),
)
_RESULTS = ("return_dict_in_generate", "output_scores", "output_logits")
_HOOKS = ("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_COUNTS = ("max_new_tokens", "num_beams", "num_return_sequences")


def read_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a ``GenerationConfig`` and the other arguments for ``generate``.

    An option that is None keeps the model's default.
    """
    known = (*_SETTINGS, *_RESULTS, *_HOOKS)
    if unknown := [name for name in options if name not in known]:
        hint = did_you_mean(unknown[0].replace("max_length", "max_new_tokens"), known, 0.8)
        raise TrtQuantError(
            f"generate() has no option {unknown[0]!r}",
            remedy=hint or f"Choose among {', '.join(sorted(known))}.",
        )
    given = {name: value for name, value in options.items() if value is not None}
    hooks = {name: given.pop(name) for name in _HOOKS if name in given}
    settings = merge_with_defaults(defaults, given)
    for name in _COUNTS:
        if type(count := settings.get(name, 1)) is not int or count < 1:
            raise TrtQuantError(f"`{name}` is {count!r:.40}", remedy="Pass a positive integer.")
    return GenerationConfig(**settings, use_cache=True), hooks


def merge_with_defaults(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's generation config, overridden by the options that are not None.

    A sampling option turns sampling on, and a temperature of 0 turns it off.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("temperature") == 0:
        given["do_sample"] = False
    elif given.keys() & set(_SAMPLING):
        given.setdefault("do_sample", True)
    settings = {name: defaults[name] for name in _SETTINGS if defaults.get(name) is not None}
    # A checkpoint's own count is often beyond the compiled length, and is no request of the caller's.
    settings.pop("max_new_tokens", None)
    settings |= given
    is_sampled = settings.get("do_sample")
    return {name: value for name, value in settings.items() if is_sampled or name not in _SAMPLING}
