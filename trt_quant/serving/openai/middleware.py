"""ASGI middleware: the API key and size limit, and Prometheus metrics."""

from __future__ import annotations

import hmac
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

OPEN_PATHS = ("/health",)

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(status: int, message: object) -> dict[str, object]:
    kind = _TYPES.get(status, "invalid_request_error")
    # A message may quote a request, which JSON lets hold half a surrogate pair.
    text = str(message).encode(errors="replace").decode()
    return {"error": {"message": text, "type": kind, "param": None, "code": None}}


def refusal(status: int, message: object) -> JSONResponse:
    return JSONResponse(error_body(status, message), status, {"Retry-After": "1"} if status == 429 else None)


class Guards:
    """ASGI middleware. It reads the whole body first, so that no route sees a part of one."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_bytes: int) -> None:
        self._app, self._api_key, self._max_bytes = app, api_key, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if self._api_key is not None and scope["path"] not in OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.encode("latin-1"), self._api_key.encode()
            ):
                return await refusal(401, "The API key is missing or wrong.")(scope, receive, send)
        body, size, has_more = bytearray(), int(headers.get("content-length", 0)), True
        while has_more and size <= self._max_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            size, has_more = max(size, len(body)), message.get("more_body", False)
        if size > self._max_bytes:
            return await refusal(413, f"The request has more than {self._max_bytes} bytes.")(
                scope, receive, send
            )
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "trt_quant_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "trt_quant_request_seconds", "Time to the last byte", ["route"], registry=registry
        )
        self.tokens = Counter("trt_quant_tokens", "Tokens read and generated", ["kind"], registry=registry)
        Gauge(
            "trt_quant_requests_running", "Requests that the engine works on", registry=registry
        ).set_function(running)
        Gauge("trt_quant_requests_waiting", "Requests in the queue", registry=registry).set_function(waiting)


class Counting:
    """ASGI middleware that counts and times requests. Paths that are no route share one label."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: frozenset[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, route = (
            time.perf_counter(),
            scope.get("path") if scope.get("path") in self._routes else "other",
        )

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)
        if scope["type"] == "http":
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
