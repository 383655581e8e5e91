"""``/v1/completions``: reads a request's prompts, and writes its choices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from trt_quant.serving.errors import BadField
from trt_quant.serving.jobs import Job, JobMaker, Piece, Prompt
from trt_quant.serving.openai.answers import Task
from trt_quant.serving.openai.logprobs import Spelling
from trt_quant.serving.openai.schemas import CompletionRequest, each_input
from trt_quant.serving.sampling import Score
from trt_quant.serving.scheduler import Scheduler
from trt_quant.serving.text_stream import TextStream

# OpenAI's default.
_NEW_TOKENS = 16


def completion_tasks(scheduler: Scheduler, spelling: Spelling, asked: CompletionRequest) -> list[Task]:
    jobs, prompts, tasks = scheduler.jobs, each_input(asked.prompt), {}
    scheduler.check_room(len(prompts) * asked.n, "prompt" if asked.n == 1 else "n")
    if asked.best_of not in (None, 1, asked.n):
        raise BadField.unsupported("best_of", "it is more or less than n")
    # The longest first, so that a refusal costs little.
    for index, one in sorted(enumerate(prompts), key=lambda item: -len(item[1])):
        prompt = Prompt(jobs.encode(one), is_scored=asked.echo and asked.logprobs is not None)
        room = jobs.room(prompt, asked.max_tokens)
        count = min(room, _NEW_TOKENS) if asked.max_tokens is None else asked.max_tokens
        new_writer = functools.partial(_Writer, spelling, jobs, one, asked)
        tasks[index] = Task(prompt, asked.sampling(count, asked.logprobs), new_writer)
    return [tasks[index] for index in range(len(prompts))]


class _Writer:
    def __init__(
        self, spelling: Spelling, jobs: JobMaker, prompt: str | list[int], asked: CompletionRequest
    ) -> None:
        self._spelling, self._has_scores, self._echoes = spelling, asked.logprobs is not None, asked.echo
        self._prompt, self._offsets = _located(jobs, prompt) if self._echoes or self._has_scores else ("", [])

    def __call__(self, job: Job, pieces: Sequence[Piece]) -> dict[str, Any]:
        echoes, self._echoes = self._echoes, False
        text, logprobs = self._prompt * echoes + "".join(piece.text for piece in pieces), None
        if self._has_scores:
            scores: list[Score | int] = [job.prompt.encoded.ids[0], *job.prompt_scores] if echoes else []
            # The end token too: evaluations take the last entry for the one token that they asked for.
            scores += [piece.score for piece in pieces if piece.score]
            offsets = [len(self._prompt) + piece.offset for piece in pieces if piece.score]
            logprobs = self._spelling.for_completion(scores, self._offsets * echoes + offsets)
        return {"text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish}


def _located(jobs: JobMaker, prompt: str | list[int]) -> tuple[str, list[int]]:
    """Return a prompt's text, and where each of its tokens begins there."""
    tokenizer = jobs.runner.tokenizer
    if isinstance(prompt, str):
        # An empty text gets a token to start from.
        spans = tokenizer(prompt, return_offsets_mapping=True).offset_mapping or [(0, 0)]
        # A span may leave out its token's space, and a token that the tokenizer added has none.
        ends = itertools.accumulate((end for _, end in spans), max, initial=0)
        return prompt, [
            min(start, last) if end else last for (start, end), last in zip(spans, ends, strict=False)
        ]
    stream = TextStream(tokenizer, [], (), jobs.special)
    parts = [(stream.length, stream.add(token, is_last=False)) for token in prompt]
    return "".join(text for _, text in parts) + stream.add(None, is_last=True), [start for start, _ in parts]
