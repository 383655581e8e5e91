"""The errors that a server's client can get."""

from __future__ import annotations

from trt_quant.errors import TrtQuantError


class BadField(TrtQuantError):
    """A request's field can't be served. `where` is its name, and `code` is OpenAI's for the cause."""

    def __init__(self, field: str, cause: str, *, remedy: str | None, code: str = "invalid_value") -> None:
        super().__init__(cause, where=field, remedy=remedy)
        self.code = code

    @classmethod
    def unsupported(cls, field: str, cause: str, remedy: str = "Leave it out.") -> BadField:
        return cls(field, cause, remedy=remedy, code="unsupported_parameter")

    @classmethod
    def missing(cls, field: str) -> BadField:
        return cls(field, "it is missing", remedy="Send it.", code="missing_required_parameter")


class QueueFull(TrtQuantError):
    """More requests wait than the server takes."""

    def __init__(self) -> None:
        super().__init__("the server's queue is full", remedy="Try again later.")


class Stopped(TrtQuantError):
    """The server's model runs no more."""

    def __init__(self) -> None:
        super().__init__("the model has stopped", remedy="See the server's log.")
