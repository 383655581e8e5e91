"""Puts the routes for one compiled model together."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving import MODEL_FAILED
from trt_quant.serving.embedder import Embedder
from trt_quant.serving.errors import BadField, QueueFull
from trt_quant.serving.openai.completions import generation_routes
from trt_quant.serving.openai.embeddings import Turns, embedding_routes
from trt_quant.serving.openai.middleware import Counting, Guards, Metrics, refusal
from trt_quant.serving.scheduler import Scheduler
from trt_quant.serving.warmup import get_ready

_ROUTES = frozenset(
    {"/health", "/metrics", "/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"}
)


@dataclass(frozen=True)
class ServerSettings:
    """The flags of ``trt-quant serve``, but for where it listens."""

    name: str
    simulate: bool = False
    api_key: str | None = None
    max_queue: int = 256
    max_request_bytes: int = 2**20
    check_plan: bool = True


def make_app(compiled: CompiledModule, settings: ServerSettings) -> FastAPI:
    """Return the application, with its model warmed up. What would fail on every request fails here."""
    artifact = artifact_of(compiled)
    get_ready(compiled, settings.simulate, settings.check_plan)
    work: Any
    if artifact.language_model is None:
        embedder, work = Embedder(compiled, settings.simulate), Turns(settings.max_queue)
    else:
        runner = LanguageModelRunner(artifact)
        work = Scheduler(runner, settings.simulate, settings.max_queue)
    metrics, started = Metrics(lambda: work.running, lambda: work.waiting), int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if isinstance(work, Scheduler):
            work.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(
        generation_routes(work, runner, settings.name, metrics)
        if isinstance(work, Scheduler)
        else embedding_routes(embedder, work, settings.name, metrics)
    )

    @app.get("/health")
    async def health() -> Any:
        if not getattr(work, "is_alive", True):
            return refusal(503, "The model has stopped. See the server's log.")
        return {"status": "ok", "runtime": "simulator" if settings.simulate else "tensorrt"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Any:
        return {
            "object": "list",
            "data": [{"id": settings.name, "object": "model", "created": started, "owned_by": "trt-quant"}],
        }

    for kind in (TrtQuantError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_refusal)
    app.add_middleware(Guards, api_key=settings.api_key, max_bytes=settings.max_request_bytes)
    app.add_middleware(Counting, metrics=metrics, routes=_ROUTES)
    return app


async def _as_refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, BadField):
        return refusal(400, error)
    if isinstance(error, TrtQuantError):
        # Without `where`, which is a path on the server.
        return refusal(
            429 if isinstance(error, QueueFull) else 400, TrtQuantError(error.cause, remedy=error.remedy)
        )
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:2])) or "the request"
        problem = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        return refusal(400, f"{field:.80}: {problem:.300}")
    if isinstance(error, HTTPException):
        is_other_kind = error.status_code == 404 and request.url.path in _ROUTES
        return refusal(error.status_code, "This model has no such route." if is_other_kind else error.detail)
    return refusal(500, MODEL_FAILED)
