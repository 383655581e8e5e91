"""Runs the model for a scheduler's rows: in one KV cache that they share, or in turn, each with its own."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation import prompting
from trt_quant.generation.cache_memory import CacheMemory
from trt_quant.generation.kv_cache import FixedCache
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner
from trt_quant.serving.batching import why_rows_interact
from trt_quant.serving.errors import BadField
from trt_quant.serving.jobs import Job
from trt_quant.serving.prefixes import Prefixes
from trt_quant.serving.sampling import score

Prefill = Iterator[Tensor | None]
"""Each item takes one step. The last is the logits that follow the prompt, and the others are None."""


def why_rows_take_turns(runner: LanguageModelRunner) -> str | None:
    """Return why requests can't share a step, or None if they can."""
    if runner.encoder_specs or not runner.description.has_fixed_cache:
        return "only a causal model with a fixed cache can step rows of different lengths together"
    return why_rows_interact(runner.signature.rows_mix_at)


class SharedRows:
    """Rows that are proven independent. They decode in one step, and a prompt reuses what any holds."""

    def __init__(self, runner: LanguageModelRunner, simulate: bool, count: int) -> None:
        self._runner, self._simulate = runner, simulate
        self._cache = cast(FixedCache, runner.new_cache(count, simulate))
        self._first_rows = [self._cache.rows(0, row + 1) for row in range(count)]
        rings = [one.shape[2] for one in self._cache.slotted if one.shape[2] < runner.max_length]
        self._prefixes = Prefixes(
            count, self._cache.chunk, min(rings, default=None), bool(self._cache.states)
        )
        self._switch = runner.description.rotary_switch or runner.max_length

    def prefill(self, job: Job, free: Sequence[int]) -> Prefill:
        """Prefill the first of the free rows."""
        ids, row, common = job.prompt.encoded.ids, free[0], self._place(job, free)
        held, cache = self._prefixes.held[row], self._cache.rows(row, row + 1)
        images = yield from _read_images(self._runner, job, self._simulate)
        chunks = cache.prefill_in_chunks(torch.tensor([ids]), images, job.prompt.is_scored, job.reused)
        while (start := len(held.tokens)) < len(ids):
            # The steps of other rows have changed them.
            for index, state in enumerate(cache.states):
                state.copy_(held.states[start][index]) if start else state.zero_()
            stop, logits = next(chunks)
            held.read(ids[start:stop])
            if cache.states and stop < len(ids):
                # Besides the newest, the one that prompts with the same beginning can start from.
                shared = max((count for count in held.states if count <= common), default=None)
                held.states = {count: one for count, one in held.states.items() if count == shared}
                held.states[stop] = [state.to("cpu", copy=True) for state in cache.states]
            yield _taken(job, stop, len(ids), logits)

    def _place(self, job: Job, free: Sequence[int]) -> int:
        """Put what can be reused into the job's row. Return `Placement.common`."""
        ids, row, has_images = job.prompt.encoded.ids, free[0], bool(job.prompt.encoded.images)
        # Scores need the logits of every token, and the same tokens may stand for other images.
        known = [] if job.prompt.is_scored or has_images else ids
        sources, targets, extent, common = self._prefixes.place(known, len(ids) > self._switch, free)
        held = self._prefixes.held[row]
        held.is_reusable, job.reused = not has_images, len(held.tokens)
        try:
            if sources:
                self._cache.copy_slots(torch.tensor(sources), torch.tensor(targets), extent)
        except Exception:
            for target in targets:
                self.leave(target, has_failed=True)
            raise
        self._cache.rows(row, row + 1).truncate(job.reused, min(held.written, self._runner.max_length - 1))
        held.written = held.written if job.reused else 0
        return common

    def decode(self, jobs: Mapping[int, Job]) -> Tensor:
        """Return the logits that follow each job's last token."""
        count, last = max(jobs) + 1, self._runner.max_length - 1
        for row, held in enumerate(self._prefixes.held[:count]):
            if row in jobs:
                held.read(jobs[row].tokens[-1:])
                held.is_reusable &= held.is_long or len(held.tokens) <= self._switch
            else:
                # A prompt that was only scored may fill its row.
                del held.tokens[last:]
                self._cache.park(row, len(held.tokens))
        ids = torch.tensor([jobs[row].tokens[-1:] if row in jobs else [0] for row in range(count)])
        return self._first_rows[count - 1].decode(ids)[list(jobs), 0]

    def groups(self, rows: Sequence[int]) -> list[Sequence[int]]:
        return [rows] if rows else []

    def leave(self, row: int, has_failed: bool) -> None:
        self._prefixes.release(row)
        if has_failed:
            held = self._prefixes.held[row]
            held.is_reusable, held.written = False, self._runner.max_length


class SeparateRows:
    """Each row has its own cache, and its own steps."""

    def __init__(self, runner: LanguageModelRunner, simulate: bool, count: int) -> None:
        self._runner, self._simulate = runner, simulate
        self._memories, self._caches = [CacheMemory() for _ in range(count)], dict[int, Any]()

    def prefill(self, job: Job, free: Sequence[int]) -> Prefill:
        row = free[0]
        runner, ids, context = self._runner, torch.tensor([job.prompt.encoded.ids]), EncoderOutputs()
        images = yield from _read_images(runner, job, self._simulate)
        if runner.encoder_specs:
            context = runner.encode(prompting.text_inputs(runner, ids.tolist(), 0), self._simulate)
            yield None
            ids = prompting.first_tokens(runner, context, self._simulate, {})
        cache = self._caches[row] = runner.new_cache(1, self._simulate, context, memory=self._memories[row])
        for stop, logits in cache.prefill_in_chunks(ids, images, job.prompt.is_scored):
            yield _taken(job, stop, ids.shape[1], logits)

    def decode(self, jobs: Mapping[int, Job]) -> Tensor:
        ((row, job),) = jobs.items()
        return self._caches[row].decode(torch.tensor([job.tokens[-1:]]))[:, 0]

    def groups(self, rows: Sequence[int]) -> list[Sequence[int]]:
        return [[row] for row in rows]

    def leave(self, row: int, has_failed: bool) -> None:
        self._caches.pop(row, None)


def _read_images(runner: LanguageModelRunner, job: Job, simulate: bool) -> Generator[None, None, Any]:
    """Run the vision tower as a step of its own, and return what it adds to the prompt's steps."""
    if not job.prompt.encoded.images:
        return None
    ids = torch.tensor([job.prompt.encoded.ids])
    try:
        images = runner.images.encode(job.prompt.encoded.images, ids, torch.ones_like(ids), simulate)
    except TrtQuantError as error:
        if isinstance(error.__cause__, RuntimeError):  # As the GPU's errors are.
            raise
        remedy = "Send other images, and leave the model's image token out of the texts."
        raise BadField(job.prompt.field, error.cause, remedy=remedy) from error
    yield None
    return images


def _taken(job: Job, stop: int, length: int, logits: Tensor) -> Tensor | None:
    """Score the prompt's tokens that a chunk predicts, and return the item of a `Prefill`."""
    tokens = job.prompt.encoded.ids[stop - logits.shape[1] + 1 : stop + 1]
    if job.prompt.is_scored and tokens:
        job.prompt_scores += score(logits[0, : len(tokens)], tokens, job.sampler.asked.logprobs or 0)
    return logits[:, -1] if stop == length else None
