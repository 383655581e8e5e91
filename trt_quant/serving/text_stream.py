"""Turns a sequence's tokens into text while it is being generated."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

# Enough of the text before a token for it to get its leading space.
_CONTEXT_TOKENS = 8


class TextStream:
    """Decodes tokens as they come. It holds back an incomplete character, and what may become a stop string.

    Of the special tokens, the text has those in `shown`. With `is_exact`, no spaces are cleaned up.

    Attributes:
        stopped_at: The stop string that the text has reached, which is left out.
        length: The characters that its tokens have made, sent or not.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stop: Sequence[str],
        shown: Container[int] = (),
        is_exact: bool = False,
    ) -> None:
        self._tokenizer, self._stop, self._shown = tokenizer, stop, shown
        self.stopped_at, self.length = "", 0
        self._backend = tokenizer.backend_tokenizer
        # transformers removes the spaces before punctuation for some tokenizers. The backend never does.
        spaced = self._backend.encode("a .", add_special_tokens=False).ids
        self._cleans_up = not is_exact and tokenizer.decode(spaced) != self._backend.decode(spaced, False)
        self._stream, self._pending, self._held = self._stream_after(prompt), list[int](), ""

    def add(self, token: int | None, is_last: bool) -> str:
        """Return the text that can now be sent."""
        new = ("" if token is None else self._step(token)) + (self._flush() if is_last else "")
        text, self.length = self._held + new, self.length + len(new)
        if found := [(text.index(stop), stop) for stop in self._stop if stop in text]:
            end, self.stopped_at = min(found)
            return text[:end]
        starts = (n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        end = len(text) - (0 if is_last else max(starts, default=0))
        self._held = text[end:]
        return text[:end]

    def spelling_of(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """The context must end in a whole character, or the stream would send it as new text."""
        contexts = (list(tokens[max(end - _CONTEXT_TOKENS, 0) : end]) for end in range(len(tokens), 0, -1))
        whole = (ids for ids in contexts if not self._backend.decode(ids, True).endswith("\ufffd"))
        return DecodeStream(next(whole, []), True)

    def _step(self, token: int) -> str:
        if token in self._shown:
            return self.spelling_of(token)
        self._pending.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # tokenizers has no class for it: a stray byte changed how earlier bytes decode.
            self._stream = self._stream_after(self._pending)
            return self._flush()
        if text is None:
            return ""
        self._pending = []
        return self._tokenizer.clean_up_tokenization(text) if self._cleans_up else text

    def _flush(self) -> str:
        """Return the tokens that the stream holds back, with U+FFFD for their incomplete characters."""
        pending, self._pending = self._pending, []
        return self._tokenizer.decode(pending, skip_special_tokens=True)
