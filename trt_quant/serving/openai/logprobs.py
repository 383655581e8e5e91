"""Writes tokens' scores in the two forms of OpenAI's API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trt_quant.serving.jobs import JobMaker
from trt_quant.serving.sampling import Score


class Spelling:
    """The bytes of each token, as it reads in the middle of a text."""

    def __init__(self, jobs: JobMaker) -> None:
        self._jobs, self._backend, self._known = (
            jobs,
            jobs.runner.tokenizer.backend_tokenizer,
            dict[int, bytes](),
        )
        # At the start of a text, a token may lose its space.
        self._before = self._backend.encode("a", add_special_tokens=False).ids

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            before, whole = (
                self._backend.decode(ids, False) for ids in (self._before, [*self._before, token])
            )
            text = self._jobs.special.get(token) or whole.removeprefix(before)
            is_partial = "\ufffd" in text and "\ufffd" not in self._backend.id_to_token(token)
            self._known[token] = (
                self._jobs.grammars.vocabulary.decode_bytes([token]) if is_partial else text.encode()
            )
        return self._known[token]

    def name_of(self, token: int) -> str:
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def for_chat(self, scores: Sequence[Score]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self.name_of(token), "logprob": logprob, "bytes": list(self.bytes_of(token))}

        content = [
            {**entry(one.token, one.logprob), "top_logprobs": [entry(*other) for other in one.top]}
            for one in scores
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scores: Sequence[Score | int], offsets: Sequence[int]) -> dict[str, Any]:
        """A prompt's first token has no score, and stands for itself."""

        def top(score: Score) -> dict[str, float]:
            # Of two tokens that read the same, the likelier one stands.
            found: dict[str, float] = {}
            for token, logprob in (*score.top, (score.token, score.logprob)):
                found.setdefault(self.name_of(token), logprob)
            return found

        return {
            "tokens": [self.name_of(one if isinstance(one, int) else one.token) for one in scores],
            "token_logprobs": [None if isinstance(one, int) else one.logprob for one in scores],
            "top_logprobs": [None if isinstance(one, int) else top(one) for one in scores],
            "text_offset": list(offsets),
        }
