"""Renders a chat request with the model's template, and refuses variables that it does not read."""

from __future__ import annotations

import inspect
import os
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import _get_template_variables

from trt_quant.data import conversations
from trt_quant.errors import TrtQuantError
from trt_quant.generation import prompting
from trt_quant.generation.encoding import Encoded, template_processor
from trt_quant.serving.errors import BadField
from trt_quant.serving.jobs import JobMaker
from trt_quant.serving.openai.messages import read_messages
from trt_quant.serving.openai.schemas import ChatRequest

# These would steer transformers itself, which could then run a client's own template.
_RESERVED = {
    name
    for owner in (PreTrainedTokenizerBase, ProcessorMixin)
    for name in inspect.signature(owner.apply_chat_template).parameters
    if name != "documents"
} | {"messages", "conversations"}


class RenderedChat:
    """A request's prompt. `tools` are those that the model is told of.

    Attributes:
        shows_tools: Whether the template has a place for them.
    """

    def __init__(self, jobs: JobMaker, asked: ChatRequest, tools: list[Any]) -> None:
        self._jobs, runner = jobs, jobs.runner
        self._messages = read_messages(asked.messages)
        has_images = bool(conversations.images_of(self._messages))
        processor = template_processor(runner, has_images)
        template = (processor or runner.tokenizer).chat_template
        if isinstance(template, dict):
            template = template.get("tool_use" if tools and "tool_use" in template else "default")
        try:
            if has_images:
                runner.images.check_taken()
        except TrtQuantError as error:
            raise BadField("messages", error.cause, remedy=error.remedy) from error
        if not template:
            raise BadField.unsupported("messages", "this model has no chat template", "Use /v1/completions.")
        self._template, self._variables = template, _variables(asked, template)
        self._plain = self._messages if processor else conversations.with_plain_texts(self._messages)
        self.text = self._render(tools=tools or None)
        jobs.check_length(self.text, "messages")
        self.shows_tools = bool(tools) and "tools" in _get_template_variables(template)
        self._variables |= {"tools": tools} if self.shows_tools else {}

    def opening(self) -> str:
        """Return what the template writes of the assistant's turn."""
        return self.text[len(os.path.commonprefix([self.text, self._render(False)])) :]  # noqa: RUF071

    def encode(self) -> Encoded:
        return self._jobs.encode(self._messages, "messages", True, **self._variables)

    def _render(self, asks: bool = True, **more: Any) -> str:
        variables = self._variables | more | {"chat_template": self._template}
        try:
            text = prompting.render_chat(self._jobs.runner.tokenizer, self._plain, asks, **variables)
            prompting.check_text(text)
        except TrtQuantError as error:
            raise BadField("messages", error.cause, remedy="Correct the messages.") from error
        return text


def _variables(asked: ChatRequest, template: str) -> dict[str, Any]:
    known, given = _get_template_variables(template) - _RESERVED, asked.chat_template_kwargs
    variables = {name: value for name, value in given.items() if value is not None or name in known}
    if unknown := variables.keys() - known:
        raise BadField.unsupported(
            "chat_template_kwargs",
            f"the model's chat template does not read {min(unknown)!r:.60}",
            remedy=f"It reads {', '.join(sorted(known))}." if known else "Leave it out.",
        )
    if (effort := asked.reasoning_effort) is not None and "reasoning_effort" in known:
        return {"reasoning_effort": effort} | variables
    if effort is not None and "enable_thinking" in known:
        return {"enable_thinking": effort != "none"} | variables
    if effort not in (None, "none"):
        cause = "the model's chat template has no such setting"
        raise BadField.unsupported("reasoning_effort", cause)
    return variables
