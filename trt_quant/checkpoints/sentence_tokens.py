"""Turns a text into the tokens that ``SentenceTransformer.encode`` gives its model."""

from __future__ import annotations

import itertools
import threading
from typing import Any, NamedTuple

from tokenizers import normalizers

from trt_quant.checkpoints.sentence_settings import SentenceSettings

# More than a cut can disturb, even within an added token.
_SPARE_WORDS = 64


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


class SentenceTokenizer:
    """It takes over the tokenizer. Threads may share it.

    A text of more than `most` tokens, after the checkpoint's own truncation, comes back with one too many.
    """

    def __init__(self, tokenizer: Any, settings: SentenceSettings, most: int) -> None:
        self._tokenizer, self._settings, self._lock = tokenizer, settings, threading.Lock()
        self._length = min(settings.max_length or most + 1, most + 1)
        self._is_cut_refused = self._length > most
        tokenizer.truncation_side = settings.truncation_side or tokenizer.truncation_side
        if settings.lower_case:
            _lower_first(tokenizer.backend_tokenizer)
        self._suffix = self._template_suffix() if settings.restores_suffix else []

    def __call__(self, text: str) -> Tokens:
        found = self._tokens(self._enough_of(self._rendered(text)))
        if self._suffix and len(found.ids) == self._length:
            # The model may pool the template's last token, which truncation has removed.
            found.ids[-len(self._suffix) :] = self._suffix[-self._length :]
        return found

    def prompt_length(self) -> int:
        """Return how many tokens a pooling leaves out if it doesn't include the prompt."""
        if not self._settings.prompt or self._settings.message_format:
            return 0
        ids = self._tokens(self._settings.prompt).ids
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.all_special_ids)

    def _tokens(self, text: str) -> Tokens:
        special = self._settings.add_special_tokens
        with self._lock:  # Each call sets the backend's truncation.
            found = self._tokenizer(
                text, add_special_tokens=special, truncation=True, max_length=self._length
            )
        return Tokens(found.input_ids, found.get("token_type_ids") or [0] * len(found.input_ids))

    def _uncut(self, text: str) -> Any:
        with self._lock:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)

    def _rendered(self, text: str, prompt: str | None = None) -> str:
        settings = self._settings
        prompt = prompt or settings.prompt
        if settings.message_format is None:
            return prompt + text
        messages = [
            {
                "role": role,
                "content": one if settings.message_format == "flat" else [{"type": "text", "text": one}],
            }
            for role, one in ([("system", prompt)] if prompt else []) + [("user", text)]
        ]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **settings.template_arguments)

    def _template_suffix(self) -> list[int]:
        """Return the last tokens that a template gives whatever its messages say."""
        first, second = (
            self._uncut(self._rendered(filler, self._settings.prompt and filler)).input_ids[::-1]
            for filler in ("0", "1 2 3 4")
        )
        same = [*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
        return first[: len(same)][::-1] if len(same) < min(len(first), len(second)) else []

    def _enough_of(self, text: str) -> str:
        """Return a start of the text that has the same outcome, since tokenizers read all before they cut."""
        size = 8 * (self._length + _SPARE_WORDS)
        while 2 * size < len(text) and self._tokenizer.is_fast:
            words = self._uncut(text[:size]).word_ids()
            if self._is_cut_refused and len(words) > 2 * self._length + _SPARE_WORDS:
                return text[:size]
            # Words are split into tokens one by one, so later ones can't change those that are kept.
            kept = words[self._length] if len(words) > self._length else None
            if (
                kept is not None
                and words[-1] > kept + _SPARE_WORDS
                and self._tokenizer.truncation_side == "right"
            ):
                return text[:size]
            size *= 4
        return text


def _lower_first(backend: Any) -> None:
    own = backend.normalizer
    is_sequence = isinstance(own, normalizers.Sequence)
    steps = [] if own is None else list(own) if is_sequence else [own]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
