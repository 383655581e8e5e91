"""``/v1/chat/completions``: reads a request's conversation, and writes its choices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from trt_quant.serving.errors import BadField
from trt_quant.serving.jobs import Job, Piece, Prompt
from trt_quant.serving.openai.answers import Task
from trt_quant.serving.openai.constraints import answer_form
from trt_quant.serving.openai.logprobs import Spelling
from trt_quant.serving.openai.markers import Markers
from trt_quant.serving.openai.replies import Reading, Reply
from trt_quant.serving.openai.schemas import ChatRequest
from trt_quant.serving.openai.templates import RenderedChat
from trt_quant.serving.scheduler import Scheduler


def chat_tasks(scheduler: Scheduler, spelling: Spelling, asked: ChatRequest) -> list[Task]:
    scheduler.check_room(asked.n, "n")
    if asked.top_logprobs and not asked.logprobs:
        raise BadField("top_logprobs", "it needs `logprobs`", remedy="Set that to true.")
    # A model that is told of tools would try to call them.
    chat = RenderedChat(scheduler.jobs, asked, [] if asked.tool_choice == "none" else asked.tools)
    limits = {
        name: count for name in ("max_tokens", "max_completion_tokens") if (count := getattr(asked, name))
    }
    field, max_tokens = min(limits.items(), key=lambda item: item[1], default=("max_tokens", None))
    prompt = Prompt(chat.encode(), "messages", is_chat=True)
    scheduler.jobs.room(prompt, max_tokens, field)
    # Last, since a grammar takes the longest to refuse.
    markers = Markers(scheduler.jobs.runner.tokenizer, chat)
    constraint, reading = answer_form(asked, scheduler.jobs.grammars, markers, chat.shows_tools)
    shown = markers.among(scheduler.jobs.special if reading.new_parser else {})
    prompt = dataclasses.replace(prompt, markers=shown, constraint=constraint)
    sampling = asked.sampling(max_tokens, asked.top_logprobs if asked.logprobs else None)
    return [Task(prompt, sampling, functools.partial(_Writer, spelling, reading, asked))]


class _Writer:
    def __init__(self, spelling: Spelling, reading: Reading, asked: ChatRequest) -> None:
        self._spelling, self._reply, self._asked, self._is_first = spelling, Reply(reading), asked, True

    def __call__(self, job: Job, pieces: Sequence[Piece]) -> dict[str, Any] | None:
        message: dict[str, Any] = {}
        # Piece by piece, so that a whole answer reads as its stream does.
        for piece in pieces:
            for key, added in self._reply.read(piece).items():
                message[key] = message[key] + added if key in message else added
        finish = "tool_calls" if pieces[-1].finish == "stop" and self._reply.has_calls else pieces[-1].finish
        scores = [piece.score for piece in pieces if piece.score is not None and not piece.is_end]
        rest = {
            "logprobs": self._spelling.for_chat(scores) if self._asked.logprobs else None,
            "finish_reason": finish,
        }
        if not self._asked.stream:
            for call in message.get("tool_calls", ()):
                del call["index"]
            blank = {"role": "assistant", "content": None if self._reply.has_calls else "", "refusal": None}
            return {"message": blank | message, **rest}
        if self._is_first:
            message, self._is_first = {"role": "assistant", "content": "", "refusal": None} | message, False
        return {"delta": {"content": ""} | message, **rest} if message or scores or finish else None
