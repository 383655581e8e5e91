"""The requests that the server takes. A field that it would have to ignore is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt

from trt_quant.serving.sampling import Sampling

MOST_INPUTS = 256


def _valid_unicode(text: str) -> str:
    text.encode()
    return text


Text = Annotated[str, AfterValidator(_valid_unicode)]
Stop = Annotated[Text, Field(min_length=1, max_length=256)]
Tokens = Annotated[list[StrictInt], Field(min_length=1)]
Inputs = Text | Tokens | Annotated[list[Text] | list[Tokens], Field(min_length=1, max_length=MOST_INPUTS)]


def each_input(inputs: Any) -> list[str | list[int]]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Request(_Strict):
    model: str | None = None
    user: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationRequest(_Request):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Clients send these at their defaults.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None

    def sampling(self, max_tokens: int | None) -> Sampling:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        penalties = self.presence_penalty or 0.0, self.frequency_penalty or 0.0
        return Sampling(max_tokens, self.temperature, self.top_p, self.seed, stop, *penalties)


class CompletionRequest(GenerationRequest):
    prompt: Inputs
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None


class TextPart(_Strict):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    """A client may send an answer back with all its fields, so unknown ones pass."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[TextPart]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    store: Literal[False] | None = None


class EmbeddingRequest(_Request):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
