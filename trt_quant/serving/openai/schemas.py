"""The requests that the server takes. A field that it would have to ignore is refused, unless it is idle.

A body of a megabyte must be refused quickly. So lists stop at their first error, a union tries one member,
and what a body can hold many of is a `TypedDict`, which runs no Python.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    WrapValidator,
    model_validator,
    with_config,
)
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from trt_quant.serving.sampling import RANGES, Sampling

MOST_INPUTS = 2048
# transformers copies what a chat template gets, value by value.
_MOST_JSON_BYTES = 2**18

# They change no answer.
_BOOKKEEPING = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# The values, besides null, with which a field asks for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
    "echo": (False,),
    "top_logprobs": (0,),
}

Item = TypeVar("Item")
Other = TypeVar("Other")
Many = Annotated[list[Item], Field(fail_fast=True)]
# A bound makes pydantic refuse half a surrogate pair, which JSON can hold.
Text = Annotated[str, Field(min_length=0)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=0, le=20)]
Tokens = Annotated[Many[StrictInt], Field(min_length=1)]


def _shape(value: Any) -> str:
    """Return the tag of a union's member. An error's path leaves out what is in angle brackets."""
    return "<many>" if isinstance(value, list | dict) else "<one>"


def _shape_of_inputs(value: Any) -> str:
    first = value[0] if isinstance(value, list) and value else ""
    return {int: "<tokens>", list: "<lists of tokens>"}.get(type(first), _shape(value))


def _plain_json(value: Any) -> Any:
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, RecursionError):
        raise ValueError("it is nested too deeply, or has a number or a text that JSON forbids") from None
    if size > _MOST_JSON_BYTES:
        raise ValueError(f"it has more than {_MOST_JSON_BYTES} bytes")
    return value


def _as_sent(value: Any, validate: Callable[[Any], Any]) -> Any:
    """A template prints a tool whole, with its keys in their order."""
    validate(value)
    return _plain_json(value)


def _within(name: str) -> Any:
    return Field(ge=RANGES[name][0], le=RANGES[name][1])


def _few(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > 1024:
        raise ValueError("it has more than 1024 tokens")
    return value


OneOrMany = Annotated[Annotated[Item, Tag("<one>")] | Annotated[Other, Tag("<many>")], Discriminator(_shape)]
Inputs = Annotated[
    Annotated[Text, Tag("<one>")]
    | Annotated[Tokens, Tag("<tokens>")]
    | Annotated[Many[Text], Field(min_length=1, max_length=MOST_INPUTS), Tag("<many>")]
    | Annotated[Many[Tokens], Field(min_length=1, max_length=MOST_INPUTS), Tag("<lists of tokens>")],
    Discriminator(_shape_of_inputs),
]
Json = Annotated[dict[str, Any], AfterValidator(_plain_json)]


def each_input(inputs: Any) -> list[str | list[int]]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs


class _Strict(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        for name, value in given.items():
            if (
                value is not None
                and name not in known
                and name not in _BOOKKEEPING
                and value not in _IDLE.get(name, ())
            ):
                field = name.encode(errors="replace").decode()
                raise PydanticCustomError("unsupported", "this server does not support it", {"field": field})
        return {name: given[name] for name in known if given.get(name) is not None}


class _Request(_Strict):
    model: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationRequest(_Request):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, _within("top_p")] | None = None
    top_k: Annotated[int, _within("top_k")] | None = None
    min_p: Annotated[float, _within("min_p")] | None = None
    seed: Annotated[int, _within("seed")] | None = None
    stop: OneOrMany[Stop, Annotated[Many[Stop], Field(max_length=16)]] = ""
    presence_penalty: Annotated[float, _within("presence_penalty")] = 0
    frequency_penalty: Annotated[float, _within("frequency_penalty")] = 0
    repetition_penalty: Annotated[float, _within("repetition_penalty")] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, _within("logit_bias")]], BeforeValidator(_few)] = {}
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        own = GenerationRequest.model_fields.keys() & Sampling.__annotations__.keys() - {"stop"}
        return Sampling(
            max_tokens, stop=stop, logprobs=logprobs, **{name: getattr(self, name) for name in own}
        )


class CompletionRequest(GenerationRequest):
    prompt: Inputs
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Annotated[Count | None, BeforeValidator(lambda count: None if count is False else count)] = None
    best_of: int | None = None


class ImageUrl(TypedDict):
    url: str
    detail: NotRequired[Literal["auto", "high"] | None]


class Part(TypedDict):
    type: Literal["text", "image_url", "refusal"]
    text: NotRequired[Text | None]
    refusal: NotRequired[Text | None]
    image_url: NotRequired[OneOrMany[str, ImageUrl] | None]


class Called(TypedDict):
    name: Text
    arguments: OneOrMany[Text, dict[str, Any]]


class ToolCall(TypedDict):
    id: NotRequired[Text | None]
    function: Called


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict):
    """Other keys go to the chat template too."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[OneOrMany[Text, Many[Part]] | None]
    name: NotRequired[Text | None]
    refusal: NotRequired[Text | None]
    reasoning: NotRequired[Text | None]
    reasoning_content: NotRequired[Text | None]
    tool_calls: NotRequired[Many[ToolCall] | None]
    tool_call_id: NotRequired[Text | None]
    function_call: NotRequired[None]
    audio: NotRequired[None]


class Function(TypedDict):
    name: Name
    description: NotRequired[Text | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class Named(TypedDict):
    name: Name


class NamedTool(TypedDict):
    type: Literal["function"]
    function: Named


class JsonSchema(TypedDict):
    name: NotRequired[Text | None]
    description: NotRequired[Text | None]
    schema: NotRequired[Json | None]
    strict: NotRequired[bool | None]


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=4096)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[Many[Tool], Field(max_length=128), WrapValidator(_as_sent)] = []
    tool_choice: OneOrMany[Literal["none", "auto", "required"], NamedTool] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Name | None = None
    chat_template_kwargs: Json = {}


class EmbeddingRequest(_Request):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
