"""Continuous batching: requests join and leave the rows of the KV cache between decoding steps."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation import prompting
from trt_quant.generation.cache_memory import CacheMemory
from trt_quant.generation.kv_cache import FixedCache
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner
from trt_quant.serving.batching import why_rows_interact
from trt_quant.serving.errors import QueueFull
from trt_quant.serving.sampling import Sampler, Sampling, TextStream, warn_of_unserved

_logger = logging.getLogger(__name__)


class Piece(NamedTuple):
    """The text that a step added to a response. `finish` is "stop", "length" or "error" on the last one."""

    text: str
    finish: str | None = None


@dataclass(eq=False)
class Job:
    """One sequence being generated.

    The scheduler's thread calls `emit`; any thread may set `is_cancelled`.
    """

    prompt: list[int]
    sampler: Sampler
    text: TextStream
    max_tokens: int
    emit: Callable[[Piece], None]
    tokens: list[int] = field(default_factory=list)
    is_cancelled: bool = False
    cache: Any = None


def check_servable(runner: LanguageModelRunner) -> None:
    if runner.tokenizer is None or "input_features" in runner.encoder_specs:
        raise TrtQuantError(
            "it takes sounds, and this server only texts" if runner.tokenizer else "it has no tokenizer",
            where=runner.artifact.file_name,
            remedy="Compile a checkpoint of a text model that has a tokenizer, or package it for TorchServe.",
        )
    if runner.description.needs_images:
        raise TrtQuantError(
            "it takes only prompts with images, and this server only texts",
            where=runner.artifact.file_name,
            remedy="Use generate(), or `trt-quant generate`.",
        )


def why_rows_take_turns(runner: LanguageModelRunner) -> str | None:
    """Return why requests can't share a step, or None if they can."""
    if runner.encoder_specs or not runner.description.has_fixed_cache:
        return "only a causal model with a fixed cache can step rows of different lengths together"
    return why_rows_interact(runner.signature.rows_mix_at)


class Scheduler:
    """Owns the KV cache, and the thread that runs prefill and decode.

    Rows are batched only if they are proven independent. Otherwise each row has a cache of its own,
    and they run in turn.
    """

    def __init__(
        self, runner: LanguageModelRunner, simulate: bool, max_waiting: int, max_rows: int | None = None
    ) -> None:
        check_servable(runner)
        warn_of_unserved(runner.description.generation_config)
        self._runner, self._simulate, self._max_waiting = runner, simulate, max_waiting
        ends = runner.description.generation_config.get("eos_token_id")
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        self._rows: list[Job | None] = [None] * min(max_rows or runner.max_batch, runner.max_batch)
        self._shared: Any = None
        self._memories = [CacheMemory() for _ in self._rows]
        if why_rows_take_turns(runner) is None:
            self._shared = runner.new_cache(len(self._rows), simulate)
            self._first_rows = [self._shared.rows(0, count + 1) for count in range(len(self._rows))]
        self._waiting: deque[Job] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._gpu = -1 if simulate else torch.cuda.current_device()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return sum(job is not None for job in self._rows)

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(not job.is_cancelled for job in self._waiting)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def make_job(self, prompt: list[int], asked: Sampling, emit: Callable[[Piece], None]) -> Job:
        """Return a job for `submit`, or raise if the request does not fit the engine."""
        runner, limit = self._runner, self._runner.max_length
        if not prompt or not all(0 <= token < runner.description.vocabulary for token in prompt):
            raise TrtQuantError(
                "the prompt is empty, or has a token outside the vocabulary",
                remedy="Use the model's own tokenizer.",
            )
        if runner.encoder_specs:
            prompting.text_inputs(runner, [prompt], 0)
        before = [] if runner.encoder_specs else prompt
        room = limit - max(len(before), 1)
        if max(asked.max_tokens or 0, 1) > room:
            raise TrtQuantError(
                f"a prompt of {len(prompt)} tokens and {asked.max_tokens or 1} new ones "
                f"exceed the length of {limit}",
                remedy="Shorten the prompt, or ask for fewer tokens.",
            )
        sampler = Sampler(
            asked, runner.description.generation_config, before or [prompting.start_token(runner)], prompt
        )
        return Job(
            prompt, sampler, TextStream(runner.tokenizer, before, asked.stop), asked.max_tokens or room, emit
        )

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all the jobs, or none."""
        if len(jobs) > (most := self._max_waiting + len(self._rows)):
            raise TrtQuantError(
                f"it has {len(jobs)} prompts, and the server holds {most}", remedy="Send fewer at a time."
            )
        with self._changed:
            self._waiting = deque(job for job in self._waiting if not job.is_cancelled)
            if len(self._waiting) + len(jobs) > self._max_waiting + len(self._rows) - self.running:
                raise QueueFull
            self._waiting += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        with torch.no_grad(), torch.cuda.device(self._gpu):
            while self._admit():
                jobs = {row: job for row, job in enumerate(self._rows) if job is not None}
                for rows in [list(jobs)] if self._shared is not None else [[row] for row in jobs]:
                    self._guarded(self._decode, rows)
        for job in filter(None, (*self._rows, *self._waiting)):
            _end(job, Piece("", "error"))

    def _admit(self) -> bool:
        """Free the rows of cancelled jobs, wait for work, and prefill new jobs. Return whether to go on."""
        with self._changed:
            self._rows = [None if job is None or job.is_cancelled else job for job in self._rows]
            self._changed.wait_for(lambda: self._is_closed or self._waiting or self.running)
            joining = []
            while self._waiting and None in self._rows and not self._is_closed:
                if not (job := self._waiting.popleft()).is_cancelled:
                    joining.append(self._rows.index(None))
                    self._rows[joining[-1]] = job
        for row in joining:
            self._guarded(self._prefill, [row])
        return not self._is_closed

    def _guarded(self, step: Callable[[list[int]], Sequence[Tensor]], rows: list[int]) -> None:
        """Run a step, and give each row its token. A failure ends only the jobs that it touches."""
        try:
            found = step(rows) if rows else ()
        except Exception:
            _logger.exception("A step of the model failed")
            for row in rows:
                self._leave(row, Piece("", "error"))
            return
        for row, logits in zip(rows, found, strict=True):
            try:
                self._advance(row, logits)
            except Exception:
                _logger.exception("A request failed")
                self._leave(row, Piece("", "error"))

    def _prefill(self, rows: list[int]) -> Sequence[Tensor]:
        (row,) = rows
        job: Any = self._rows[row]
        ids, context = torch.tensor([job.prompt]), EncoderOutputs()
        if self._shared is not None:
            cache: FixedCache = self._shared.rows(row, row + 1)
            cache.clear()
            return cache.prefill(ids, torch.ones_like(ids))[0].unbind()
        if self._runner.encoder_specs:
            context = self._runner.encode(
                prompting.text_inputs(self._runner, [job.prompt], 0), self._simulate
            )
            ids = prompting.first_tokens(self._runner, context, self._simulate, {})
        job.cache, logits = self._runner.start(
            ids, torch.ones_like(ids), self._simulate, context, self._memories[row]
        )
        return logits[0].unbind()

    def _decode(self, rows: list[int]) -> Sequence[Tensor]:
        if self._shared is None:
            job: Any = self._rows[rows[0]]
            return job.cache.decode(torch.tensor([job.tokens[-1:]]))[0].unbind()
        jobs = self._rows[: rows[-1] + 1]
        for row in (row for row, job in enumerate(jobs) if job is None):
            self._shared.rewind(row)
        ids = torch.tensor([job.tokens[-1:] if job else [0] for job in jobs])
        return self._first_rows[rows[-1]].decode(ids)[rows, 0].cpu().unbind()

    def _advance(self, row: int, logits: Tensor) -> None:
        job: Any = self._rows[row]
        job.tokens.append(token := job.sampler.pick(logits, job.tokens))
        finish = "stop" if token in self._ends else "length" if len(job.tokens) == job.max_tokens else None
        text = job.text.add(None if token in self._ends else token, is_last=finish is not None)
        if finish or job.text.has_stopped:
            self._leave(row, Piece(text, "stop" if job.text.has_stopped else finish))
        elif text:
            job.emit(Piece(text))

    def _leave(self, row: int, last: Piece) -> None:
        job, self._rows[row] = self._rows[row], None
        if job is not None:
            _end(job, last)


def _end(job: Job, last: Piece) -> None:
    job.cache = None
    try:
        job.emit(last)
    except Exception:  # The thread must outlive a client that can't be reached.
        _logger.exception("An answer could not be sent")
