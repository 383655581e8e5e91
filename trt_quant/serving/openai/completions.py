"""``/v1/completions``: reads a request's prompts, and writes its choices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from trt_quant.serving.errors import BadField
from trt_quant.serving.jobs import Job, Piece, Prompt
from trt_quant.serving.openai.answers import Task
from trt_quant.serving.openai.logprobs import Spelling, characters_in
from trt_quant.serving.openai.schemas import CompletionRequest, each_input
from trt_quant.serving.sampling import Score
from trt_quant.serving.scheduler import Scheduler

# OpenAI's default.
_NEW_TOKENS = 16


def completion_tasks(scheduler: Scheduler, spelling: Spelling, asked: CompletionRequest) -> list[Task]:
    jobs, prompts, tasks = scheduler.jobs, each_input(asked.prompt), []
    scheduler.check_count(len(prompts) * asked.n, "prompt" if asked.n == 1 else "n")
    if asked.best_of not in (None, 1, asked.n):
        raise BadField(
            "best_of", "it is more or less than n", remedy="Leave it out.", code="unsupported_value"
        )
    for one in prompts:
        prompt = Prompt(jobs.encode(one), is_scored=asked.echo and asked.logprobs is not None)
        room = jobs.room(prompt, asked.max_tokens)
        sampling = asked.sampling(
            min(room, _NEW_TOKENS) if asked.max_tokens is None else asked.max_tokens, asked.logprobs
        )
        tasks.append(
            Task(prompt, sampling, functools.partial(_Writer, spelling, jobs.runner.tokenizer, one, asked))
        )
    return tasks


class _Writer:
    def __init__(
        self, spelling: Spelling, tokenizer: Any, prompt: str | list[int], asked: CompletionRequest
    ) -> None:
        self._spelling, self._asked = spelling, asked
        self._prompt = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._offset, self._echoes = len(self._prompt), asked.echo

    def __call__(self, job: Job, pieces: Sequence[Piece]) -> dict[str, Any]:
        echoes, self._echoes = self._echoes, False
        text, logprobs = self._prompt * echoes + "".join(piece.text for piece in pieces), None
        if self._asked.logprobs is not None:
            ids = job.prompt.encoded.ids
            scores: list[Score | int] = [ids[0], *job.prompt_scores] if echoes else []
            offsets = self._offsets_in_prompt(ids) if echoes else []
            # The end token too: evaluations take the last entry for the one token that they asked for.
            for score in (piece.score for piece in pieces if piece.score is not None):
                scores.append(score)
                offsets.append(self._offset)
                self._offset += self._spelling.length_of(score.token)
            logprobs = self._spelling.for_completion(scores, offsets)
        return {"text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish}

    def _offsets_in_prompt(self, ids: Sequence[int]) -> list[int]:
        """A token that the tokenizer added, or a space that it put first, is not in the text."""
        text, place, characters, offsets = self._prompt.encode(), 0, 0, []
        for spelled in map(self._spelling.bytes_of, ids):
            offsets.append(characters)
            found = next((one for one in (spelled, spelled.lstrip(b" ")) if text.startswith(one, place)), b"")
            place, characters = place + len(found), characters + characters_in(found)
        return offsets
