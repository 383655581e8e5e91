"""Runs a request's jobs, and sends their pieces as one answer or as a stream of chunks."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from trt_quant.serving.jobs import Job, Piece, Prompt
from trt_quant.serving.openai.metrics import ARRIVAL, FAILURE, GONE, Metrics
from trt_quant.serving.openai.refusals import refusal_for
from trt_quant.serving.openai.schemas import ChatRequest, GenerationRequest
from trt_quant.serving.sampling import Sampling
from trt_quant.serving.scheduler import Scheduler

Writer = Callable[[Job, Sequence[Piece]], dict[str, Any] | None]
"""Turns a job's next pieces into the fields of its choice, or None if they add nothing to send."""

_logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """One of a request's prompts. Each of its choices gets a new writer."""

    prompt: Prompt
    sampling: Sampling
    new_writer: Callable[[], Writer]


class Answer:
    def __init__(self, scheduler: Scheduler, name: str, metrics: Metrics, asked: GenerationRequest) -> None:
        self._scheduler, self._metrics, self._asked = scheduler, metrics, asked
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Piece]]()
        prefix, kind = "cmpl", "text_completion"
        if isinstance(asked, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * asked.stream
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }
        self._jobs, self._writers = list[Job](), list[Writer]()

    async def respond(self, request: Request, read_tasks: Callable[[], Sequence[Task]]) -> Response:
        """`read_tasks` may take its time: it runs in a thread."""
        jobs = await run_in_threadpool(self._prepare, read_tasks)
        self._scheduler.submit(jobs)
        self._jobs = jobs
        close = functools.partial(self._close, request.scope[ARRIVAL])
        if self._asked.stream:
            return _Events(self._events(request.scope), close)
        whole, leaving = asyncio.ensure_future(self._whole()), asyncio.ensure_future(request.receive())
        try:
            # The body has been read, so the next message can only say that the client has gone.
            await asyncio.wait((whole, leaving), return_when=asyncio.FIRST_COMPLETED)
            return whole.result() if whole.done() else Response(status_code=GONE)
        finally:
            whole.cancel()
            leaving.cancel()
            close()

    def _prepare(self, read_tasks: Callable[[], Sequence[Task]]) -> list[Job]:
        jobs: list[Job] = []
        for prompt, sampling, new_writer in read_tasks():
            for choice in range(self._asked.n):
                seed = None if sampling.seed is None else sampling.seed + choice * 2**64
                emit = functools.partial(self._receive, len(jobs))
                jobs.append(self._scheduler.jobs.make(prompt, dataclasses.replace(sampling, seed=seed), emit))
                self._writers.append(new_writer())
        return jobs

    def _receive(self, index: int, piece: Piece) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, piece))

    def _close(self, arrival: float) -> None:
        usage = self._usage()
        self._metrics.tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._metrics.tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._metrics.tokens.labels("completion").inc(usage["completion_tokens"])
        for job in self._jobs:
            job.is_cancelled = True
            if job.first_token_time is not None:
                self._metrics.first_token.observe(job.first_token_time - arrival)
        # The jobs refer back to this answer, and a cycle would wait for the collector.
        self._jobs = []

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self._jobs)
        while unfinished:
            index, piece = await self._queue.get()
            unfinished -= piece.finish is not None
            yield index, piece

    async def _whole(self) -> Response:
        jobs, pieces = self._jobs, [list[Piece]() for _ in self._jobs]
        async for index, piece in self._pieces():
            if piece.finish == "error":
                return refusal_for(piece.refusal)
            pieces[index].append(piece)

        def write() -> Response:
            each = zip(self._writers, jobs, pieces, strict=True)
            choices = [
                {"index": index, **(one(job, own) or {})} for index, (one, job, own) in enumerate(each)
            ]
            return JSONResponse({**self._head, "choices": choices, "usage": self._usage()})

        return await run_in_threadpool(write)

    async def _events(self, scope: Scope) -> AsyncIterator[str]:
        has_usage = self._asked.stream_options.include_usage
        head = {**self._head, "usage": None} if has_usage else self._head
        try:
            async for index, piece in self._pieces():
                if piece.finish == "error":
                    yield _error_event(piece.refusal, scope)
                    return
                if (choice := self._writers[index](self._jobs[index], [piece])) is not None:
                    yield _event({**head, "choices": [{"index": index, **choice}]})
        except Exception as error:
            _logger.exception("An answer could not be written")
            yield _error_event(error, scope)
            return
        if has_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        firsts, made = self._jobs[:: self._asked.n], sum(len(job.tokens) for job in self._jobs)
        read = sum(len(job.prompt.encoded.ids) for job in firsts)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(job.reused for job in firsts)},
        }


class _Events(StreamingResponse):
    """Server-sent events, with something to do however they end."""

    def __init__(self, events: AsyncIterator[str], on_end: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, leaving = (asyncio.ensure_future(one) for one in (self.stream_response(send), receive()))
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            leaving.cancel()
            self._on_end()


def _event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _error_event(error: Exception | None, scope: Scope) -> str:
    refusal = refusal_for(error)
    scope[FAILURE] = refusal.status_code
    return _event(json.loads(bytes(refusal.body)))
