"""Errors in OpenAI's shape."""

from __future__ import annotations

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.responses import JSONResponse

from trt_quant.errors import TrtQuantError
from trt_quant.serving import MODEL_FAILED
from trt_quant.serving.errors import BadField, QueueFull, Stopped

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_CODES = {"missing": "missing_required_parameter", "unsupported": "unsupported_parameter"}


def refusal(status: int, message: object, param: str | None = None, code: str | None = None) -> JSONResponse:
    # A message may quote a request, which JSON lets hold half a surrogate pair.
    text = str(message).encode(errors="replace").decode()
    error = {
        "message": text,
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": param,
        "code": code,
    }
    return JSONResponse({"error": error}, status, {"Retry-After": "1"} if status == 429 else None)


def refusal_for(error: Exception | None) -> JSONResponse:
    if isinstance(error, BadField):
        return refusal(400, error, error.where, error.code)
    if isinstance(error, QueueFull):
        return refusal(429, error, code="rate_limit_exceeded")
    if isinstance(error, Stopped):
        return refusal(503, error)
    if isinstance(error, TrtQuantError):
        # Without `where`, which is a path on the server.
        return refusal(400, TrtQuantError(error.cause, remedy=error.remedy))
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    response = refusal(500, MODEL_FAILED)
    # uvicorn hangs up after an exception, so a client must not send its next request here.
    response.headers["Connection"] = "close"
    return response


def _invalid(error: Any) -> JSONResponse:
    if error["type"] == "json_invalid":
        return refusal(400, f"The body is not JSON ({error['ctx']['error']}).", code="invalid_json")
    if isinstance(error.get("input"), bytes):
        return refusal(400, "Send the body with `Content-Type: application/json`.", code="invalid_json")
    path = [step for step in error["loc"][1:] if not str(step).startswith(("<", "["))]
    path += [error["ctx"]["field"]] if error["type"] == "unsupported" else []
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:81]
    problem = "this server does not support it" if error["type"] == "none_required" else error["msg"]
    message = f"{field or 'the request'}: {problem.removeprefix('Value error, '):.300}"
    return refusal(400, message, field or None, _CODES.get(error["type"], "invalid_value"))
