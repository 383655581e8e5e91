"""``/v1/chat/completions`` and ``/v1/completions``."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from trt_quant.generation.encoding import encode_text
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving import MODEL_FAILED
from trt_quant.serving.openai.middleware import Metrics, error_body, refusal
from trt_quant.serving.openai.schemas import ChatRequest, CompletionRequest, GenerationRequest, each_input
from trt_quant.serving.scheduler import Piece, Scheduler

# OpenAI's default for completions.
_COMPLETION_TOKENS = 16


def generation_routes(
    scheduler: Scheduler, runner: LanguageModelRunner, name: str, metrics: Metrics
) -> APIRouter:
    router, tokens_of = APIRouter(), functools.partial(encode_text, runner, lambda: runner.tokenizer)

    @router.post("/v1/chat/completions")
    async def chat(asked: ChatRequest, request: Request) -> Response:
        messages = [message.plain() for message in asked.messages]
        tokens = await run_in_threadpool(tokens_of, messages, True)
        count = asked.max_completion_tokens or asked.max_tokens
        return await _Answer(scheduler, name, metrics, asked, [tokens], count).respond(request)

    @router.post("/v1/completions")
    async def complete(asked: CompletionRequest, request: Request) -> Response:
        def encode() -> list[list[int]]:
            return [
                tokens_of(one, False) if isinstance(one, str) else one for one in each_input(asked.prompt)
            ]

        answer = _Answer(scheduler, name, metrics, asked, await run_in_threadpool(encode), asked.max_tokens)
        for job in answer.jobs if asked.max_tokens is None else ():
            job.max_tokens = min(job.max_tokens, _COMPLETION_TOKENS)
        return await answer.respond(request)

    return router


class _Answer:
    """The jobs of one request, and their chunks in OpenAI's format."""

    def __init__(
        self,
        scheduler: Scheduler,
        name: str,
        metrics: Metrics,
        asked: GenerationRequest,
        rows: Sequence[list[int]],
        count: int | None,
    ) -> None:
        self._scheduler, self._metrics, self._asked = scheduler, metrics, asked
        self._is_chat, self._loop = isinstance(asked, ChatRequest), asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Piece]] = asyncio.Queue()
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self.jobs = [
            scheduler.make_job(row, asked.sampling(count), functools.partial(self._receive, index))
            for index, row in enumerate(rows)
        ]

    async def respond(self, request: Request) -> Response:
        self._scheduler.submit(self.jobs)
        if self._asked.stream:
            return _Events(self._events(), self._close)
        whole, leaving = asyncio.ensure_future(self._whole()), asyncio.ensure_future(request.receive())
        try:
            # The body has been read, so the next message can only say that the client has gone.
            await asyncio.wait((whole, leaving), return_when=asyncio.FIRST_COMPLETED)
            return whole.result() if whole.done() else Response(status_code=499)
        finally:
            whole.cancel()
            leaving.cancel()
            self._close()

    def _receive(self, index: int, piece: Piece) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, piece))

    def _close(self) -> None:
        usage = self._usage()
        self._metrics.tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._metrics.tokens.labels("completion").inc(usage["completion_tokens"])
        for job in self.jobs:
            job.is_cancelled = True
        # The jobs refer back to this answer, and a cycle would wait for the collector.
        self.jobs = []

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self.jobs)
        while unfinished:
            index, piece = await self._queue.get()
            unfinished -= piece.finish is not None
            yield index, piece

    async def _whole(self) -> Response:
        answers = [Piece("")] * len(self.jobs)
        async for index, piece in self._pieces():
            if piece.finish == "error":
                return refusal(500, MODEL_FAILED)
            answers[index] = Piece(answers[index].text + piece.text, piece.finish)
        choices = [self._choice(index, piece, "message") for index, piece in enumerate(answers)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return JSONResponse({**self._head, "object": kind, "choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        has_role = True
        async for index, piece in self._pieces():
            if piece.finish == "error":
                yield _event(error_body(500, MODEL_FAILED))
                return
            yield _event({**head, "choices": [self._choice(index, piece, "delta", has_role)]})
            has_role = False
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, piece: Piece, key: str, has_role: bool = True) -> dict[str, Any]:
        message = {"role": "assistant"} if has_role else {}
        content = {key: {**message, "content": piece.text}} if self._is_chat else {"text": piece.text}
        return {"index": index, **content, "logprobs": None, "finish_reason": piece.finish}

    def _usage(self) -> dict[str, int]:
        read, made = sum(len(job.prompt) for job in self.jobs), sum(len(job.tokens) for job in self.jobs)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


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
