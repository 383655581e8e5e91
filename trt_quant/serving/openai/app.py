"""Puts the routes for one compiled model together."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.serving.embedder import Embedder
from trt_quant.serving.errors import Stopped
from trt_quant.serving.health import Health
from trt_quant.serving.openai.answers import Answer
from trt_quant.serving.openai.chat import chat_tasks
from trt_quant.serving.openai.completions import completion_tasks
from trt_quant.serving.openai.embeddings import Turns, embedding_routes
from trt_quant.serving.openai.guards import Guards
from trt_quant.serving.openai.logprobs import Spelling
from trt_quant.serving.openai.metrics import Counting, Metrics
from trt_quant.serving.openai.refusals import refusal, refusal_for
from trt_quant.serving.openai.schemas import ChatRequest, CompletionRequest
from trt_quant.serving.scheduler import Scheduler
from trt_quant.serving.warmup import get_ready

_MODEL_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_ROUTES = ("/health", "/metrics", "/openapi.json", "/v1/models", *_MODEL_ROUTES)
_TEXT_BYTES, _IMAGE_BYTES = 2**20, 20 * 2**20


@dataclass(frozen=True)
class ServerSettings:
    """The flags of ``trt-quant serve``, but for where it listens."""

    name: str
    simulate: bool = False
    api_key: str | None = None
    max_queue: int = 256
    max_request_bytes: int | None = None
    check_plan: bool = True


def make_app(compiled: CompiledModule, settings: ServerSettings) -> FastAPI:
    """Return the application, with its model warmed up. What would fail on every request fails here.

    Its ``state.health`` tells when the process should end.
    """
    artifact, max_bytes = artifact_of(compiled), _TEXT_BYTES
    get_ready(compiled, settings.simulate, settings.check_plan)
    work: Any
    if (model := artifact.language_model) is None:
        embedder, work = Embedder(compiled, settings.simulate), Turns(settings.max_queue)
        health = embedder.health
    else:
        work = Scheduler(LanguageModelRunner(artifact), settings.simulate, settings.max_queue)
        health, max_bytes = work.health, _IMAGE_BYTES if model.takes_images else _TEXT_BYTES
    metrics = Metrics(lambda: work.running, lambda: work.waiting)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if isinstance(work, Scheduler):
            work.close()

    # The pages about the schema would load scripts from other hosts.
    app = FastAPI(title="trt-quant", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.health = health
    app.include_router(_status_routes(settings, health, metrics))
    app.include_router(
        _generation_routes(work, settings.name, metrics)
        if isinstance(work, Scheduler)
        else embedding_routes(embedder, work, settings.name, metrics)
    )
    for kind in (TrtQuantError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_refusal)
    app.add_middleware(Guards, api_key=settings.api_key, max_bytes=settings.max_request_bytes or max_bytes)
    app.add_middleware(Counting, metrics=metrics, route_of=_route_of)
    return app


def _status_routes(settings: ServerSettings, health: Health, metrics: Metrics) -> APIRouter:
    router = APIRouter()
    model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "trt-quant"}

    @router.get("/health")
    async def check() -> Any:
        if health.has_failed:
            raise Stopped
        return {"status": "ok", "runtime": "simulator" if settings.simulate else "tensorrt"}

    @router.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [model]}

    @router.get("/v1/models/{id:path}")
    async def one_model(id: str) -> Any:
        if id == settings.name:
            return model
        return refusal(404, f"This server has only the model {settings.name!r}.", "model", "model_not_found")

    return router


def _generation_routes(scheduler: Scheduler, name: str, metrics: Metrics) -> APIRouter:
    router, spelling = APIRouter(), Spelling(scheduler.jobs)
    # Now, so that no stream waits for it. A request that needs it gets the error.
    with contextlib.suppress(TrtQuantError):
        scheduler.jobs.grammars.check("")

    @router.post("/v1/chat/completions")
    async def chat(asked: ChatRequest, request: Request) -> Response:
        read = functools.partial(chat_tasks, scheduler, spelling, asked)
        return await Answer(scheduler, name, metrics, asked).respond(request, read)

    @router.post("/v1/completions")
    async def complete(asked: CompletionRequest, request: Request) -> Response:
        read = functools.partial(completion_tasks, scheduler, spelling, asked)
        return await Answer(scheduler, name, metrics, asked).respond(request, read)

    return router


def _route_of(path: str) -> str | None:
    return path if path in _ROUTES else "/v1/models/{id}" if path.startswith("/v1/models/") else None


async def _as_refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal_for(error)
    is_other_kind = error.status_code == 404 and request.url.path in _MODEL_ROUTES
    response = refusal(error.status_code, "This model has no such route." if is_other_kind else error.detail)
    response.headers.update(error.headers or {})
    return response
