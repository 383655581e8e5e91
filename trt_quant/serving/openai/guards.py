"""ASGI middleware for the API key, and the limit on a request's size."""

from __future__ import annotations

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trt_quant.serving.openai.refusals import refusal

OPEN_PATHS = ("/health",)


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
                return await refusal(401, "The API key is missing or wrong.", code="invalid_api_key")(
                    scope, receive, send
                )
        body, size, has_more = bytearray(), int(headers.get("content-length", 0)), True
        while has_more and size <= self._max_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            size, has_more = max(size, len(body)), message.get("more_body", False)
        if size > self._max_bytes:
            cause = f"The request has more than {self._max_bytes} bytes (--max-request-bytes)."
            return await refusal(413, cause, code="request_too_large")(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)
