"""The server's Prometheus metrics."""

from __future__ import annotations

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ARRIVAL, FAILURE = "trt_quant.arrival", "trt_quant.failure"
"""Keys of a request's scope: its `time.perf_counter`, and the status of an error inside its stream."""
# nginx's status for a client that has hung up.
GONE = 499
# Prometheus' own buckets end at 10 s, which a long answer passes.
_SECONDS = (*Histogram.DEFAULT_BUCKETS[:-1], 20, 40, 80, 160, 320)


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "trt_quant_requests", "Requests, by how they ended", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "trt_quant_request_seconds",
            "Time to the last byte",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.first_token = Histogram(
            "trt_quant_time_to_first_token_seconds",
            "From a request's arrival, for each answer",
            buckets=_SECONDS,
            registry=registry,
        )
        self.tokens = Counter("trt_quant_tokens", "Tokens read and generated", ["kind"], registry=registry)
        Gauge(
            "trt_quant_requests_running", "Requests that the engine works on", registry=registry
        ).set_function(running)
        Gauge("trt_quant_requests_waiting", "Requests in the queue", registry=registry).set_function(waiting)


class Counting:
    """ASGI middleware that counts and times each request once. Paths that are no route share one label."""

    def __init__(self, app: ASGIApp, metrics: Metrics, route_of: Callable[[str], str | None]) -> None:
        self._app, self._metrics, self._route_of = app, metrics, route_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[ARRIVAL], route = time.perf_counter(), self._route_of(scope["path"]) or "other"
        status, is_counted = GONE, False

        def count(status: int) -> None:
            nonlocal is_counted
            if not is_counted:
                self._metrics.requests.labels(route, scope.get(FAILURE, status)).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - scope[ARRIVAL])
            is_counted = True

        async def counted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                count(status)
            await send(message)

        try:
            await self._app(scope, receive, counted)
        except Exception:
            count(500)
            raise
        finally:
            count(GONE)
