"""``/v1/embeddings``: turns texts into the vectors of a compiled embedding model."""

from __future__ import annotations

import asyncio
import base64
import json

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from torch import Tensor

from trt_quant.checkpoints.sentence_tokens import Tokens
from trt_quant.serving.embedder import Embedder
from trt_quant.serving.errors import QueueFull
from trt_quant.serving.openai.metrics import GONE, Metrics
from trt_quant.serving.openai.schemas import EmbeddingRequest, each_input


class Turns:
    """Lets one batch at a time run the engine, and counts the requests that wait."""

    def __init__(self, max_waiting: int) -> None:
        self.lock, self.max_waiting, self.admitted = asyncio.Lock(), max_waiting, 0

    @property
    def running(self) -> int:
        return int(self.lock.locked())

    @property
    def waiting(self) -> int:
        return self.admitted - self.running


def embedding_routes(embedder: Embedder, turns: Turns, name: str, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    async def vectors_of(rows: list[Tokens], dimensions: int | None, request: Request) -> list[Tensor] | None:
        """Return None if the client has left. Other requests get a turn between its batches."""
        found: dict[int, Tensor] = {}
        for batch in embedder.batches(rows):
            async with turns.lock:
                if await request.is_disconnected():
                    return None
                vectors = await run_in_threadpool(embedder.embed, [rows[one] for one in batch], dimensions)
            found.update(zip(batch, vectors, strict=True))
        return [found[index] for index in range(len(rows))]

    @router.post("/v1/embeddings")
    async def embed(asked: EmbeddingRequest, request: Request) -> Response:
        embedder.check_dimensions(asked.dimensions)
        if turns.admitted > turns.max_waiting:
            raise QueueFull
        turns.admitted += 1
        try:
            rows = await run_in_threadpool(embedder.tokens_of, each_input(asked.input))
            vectors = await vectors_of(rows, asked.dimensions, request)
        finally:
            turns.admitted -= 1
        if vectors is None:
            return Response(status_code=GONE)
        count = sum(len(row.ids) for row in rows)
        metrics.tokens.labels("prompt").inc(count)
        body = await run_in_threadpool(_answer, vectors, asked.encoding_format == "base64", name, count)
        return Response(body, media_type="application/json")

    return router


def _answer(vectors: list[Tensor], as_base64: bool, name: str, tokens: int) -> bytes:
    def item(index: int, vector: Tensor) -> bytes:
        own = (
            base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
            if as_base64
            else vector.tolist()
        )
        return _dumped({"object": "embedding", "index": index, "embedding": own})

    # One call of json.dumps holds the GIL until it ends, which would stall the event loop.
    data = b",".join(item(index, vector) for index, vector in enumerate(vectors))
    usage = _dumped({"prompt_tokens": tokens, "total_tokens": tokens})
    return b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % (data, _dumped(name), usage)


def _dumped(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
