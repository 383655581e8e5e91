"""Tool calls, reasoning and structured output, through the real openai client."""

import base64
import io
import json
import types

import jsonschema_rs
import openai
import PIL.Image
import pydantic
import pytest
import torch

from tests.helpers.chat_model import CLOCK, WEATHER, chat_pair, chat_tokenizer, wanting_to_say
from tests.helpers.serving import client_for, configured, serving
from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.generation.preprocessors import pack_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'
STRICT = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 3},
        "kinds": {"type": "array", "items": {"enum": [None, 1.5, "</think><tool_call>"]}, "maxItems": 2},
    },
    "required": ["note", "kinds"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def served():
    compiled = configured(chat_pair()[1])
    with serving(compiled) as address:
        yield client_for(address), artifact_of(compiled).language_model.generation_config


@pytest.fixture
def client(served):
    return served[0]


@pytest.fixture
def says(served, monkeypatch):
    return lambda *texts: monkeypatch.setitem(served[1], "sequence_bias", wanting_to_say(*texts))


def ask(client, messages=HELLO, **fields):
    """Return the content, reasoning, calls and finish reason, which an answer and its stream must share."""
    found, asked = [], {"model": "tiny", "messages": messages, "max_tokens": 70, "seed": 0} | fields
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    for (choice,) in (
        client.chat.completions.create(**asked).choices,
        state.current_completion_snapshot.choices,
    ):
        message = choice.message
        calls = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or ()]
        found.append(
            (message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason)
        )
    assert found[0] == found[1]
    return found[0]


def thinking(is_on):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": is_on}}}


def test_the_prompt_is_the_one_that_transformers_renders(client):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    answer = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
    sent = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, answer]
    own = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
    }
    ids = chat_tokenizer().apply_chat_template(
        [*HELLO, own, answer], [WEATHER], add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    found = client.chat.completions.create(
        model="",
        messages=sent,
        tools=[WEATHER],
        max_tokens=1,
        logprobs=True,
        top_logprobs=20,
        **thinking(False),
    )
    wanted = chat_pair()[0](torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(20)
    (first,) = found.choices[0].logprobs.content
    assert found.usage.prompt_tokens == len(ids)
    assert [one.logprob for one in first.top_logprobs] == pytest.approx(wanted.values.tolist(), abs=1e-2)
    spelled = [bytes(one.bytes).decode(errors="replace") for one in first.top_logprobs]
    assert spelled == [chat_tokenizer().decode([token]) for token in wanted.indices.tolist()]


@pytest.mark.parametrize(
    ("end", "stop"),
    [("<|im_end|>", None), ("<|endoftext|>", None), ("<|other|>", "<|other|>"), ("<|other|>!", "<|other|>!")],
)
def test_a_chat_ends_at_every_end_token_and_at_a_special_stop(client, says, end, stop):
    says(f"No{end} more")
    assert ask(client, stop=stop) == ("No", None, [], "stop")


def test_reasoning_content_and_calls_come_apart_as_transformers_parses_them(client, says):
    calls = (
        f'<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>'
    )
    says(f"<think> Hm é </think>\n\nSo<|other|>. \n{calls}<|im_end|>")
    wanted = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
    assert ask(client, tools=[WEATHER, CLOCK], max_tokens=99) == ("So.", "Hm é", wanted, "tool_calls")


def test_only_the_first_call_is_sent_where_they_may_not_be_parallel(client, says):
    says('<tool_call>{"name": "clock"}</tool_call><tool_call>{"name": "b"}</tool_call><|im_end|>')
    assert ask(client, tools=[CLOCK], parallel_tool_calls=False)[2] == [("clock", {})]


@pytest.mark.parametrize(
    "body", ["{name", "[1]", '{"name": "a", "arguments": [1]}', '{"name": "a", "arguments": {"b": NaN}}']
)
def test_a_malformed_call_is_content_and_spoils_no_other(client, says, body):
    says(f'<tool_call>{body}</tool_call><tool_call>{{"name": "clock"}}</tool_call><|im_end|>')
    assert ask(client, tools=[CLOCK]) == (
        f"<tool_call>{body}</tool_call>",
        None,
        [("clock", {})],
        "tool_calls",
    )


def test_a_call_that_is_not_wanted_is_content(client, says):
    says('<tool_call>{"name": "clock"}</tool_call><|im_end|>')
    assert ask(client, tools=[CLOCK], tool_choice="none")[::2] == (
        '<tool_call>{"name": "clock"}</tool_call>',
        [],
    )


def test_a_call_in_tags_counts_only_with_its_closer():
    """Qwen3.5 writes them so. Half of one parses too."""
    half, rest = "<tool_call><function=weather><parameter=days>2</parameter>", "</function></tool_call>"
    qwen = types.SimpleNamespace(config=types.SimpleNamespace(model_type="qwen3_5"))
    compiled = CompiledModule(artifact_of(chat_pair()[1]).attach(pack_tokenizer(chat_tokenizer(), qwen)))
    with serving(configured(compiled, sequence_bias=wanting_to_say(f"{half}{rest}!"))) as address:
        found = [
            ask(client_for(address), tools=[WEATHER], stop=stop)[::2] for stop in ("!", "</tool_call>", "</f")
        ]
    assert found == [*[("", [("weather", {"days": 2})])] * 2, (half, [])]


@pytest.mark.parametrize(
    ("pieces", "fields"),
    [
        (["<think>a</", "think> 3"], {"response_format": FORMAT}),
        (["a <th", "ink>3<|im_end|>"], {"tools": [STRICT]}),
        (["<tool_", 'call>{"name": "weather", "arguments": {}}'], {"tools": [STRICT]}),
    ],
)
def test_a_marker_in_ordinary_tokens_does_not_get_past_the_grammar(client, says, pieces, fields):
    says(*pieces)
    content, reasoning, calls, _ = ask(client, max_tokens=40, **fields)
    assert (content.startswith("3"), reasoning == "3", calls) == (False, False, [])


@pytest.mark.parametrize(
    "bounds", [{"exclusiveMinimum": 0, "maximum": 0.5}, {"minimum": -1.5, "exclusiveMaximum": -1}]
)
def test_an_exclusive_bound_is_excluded(client, says, bounds):
    says(f"{bounds.get('exclusiveMinimum', -1)}<|im_end|>")
    content, *_ = ask(client, max_tokens=12, **schema(type="number", **bounds), **thinking(False))
    jsonschema_rs.validate(bounds, json.loads(content))


def test_reasoning_that_the_template_opens_comes_before_the_json(client, says):
    says('Hm {} </think>\n\n{"note": "a", "kinds": ["')
    content, *rest = ask(client, response_format=FORMAT, max_tokens=99, **thinking(True))
    assert (json.loads(content)["kinds"][0], rest) == ("</think><tool_call>", ["Hm {}", [], "stop"])


@pytest.mark.parametrize("fields", [{}, {"response_format": FORMAT}])
@pytest.mark.parametrize(("is_on", "thought"), [(None, "<think>a</think>"), (True, "a</think>"), (False, "")])
def test_a_call_that_the_model_may_choose_is_held_to_its_schema(client, says, fields, is_on, thought):
    says(f'{thought}<tool_call>\n{{"name": "weather", "arguments": {{"town": 1}}}}')
    # It is not strict, so its schema need not be enforceable.
    loose = {"type": "function", "function": {"name": "b", "parameters": {"uniqueItems": True}}}
    fields = fields | ({} if is_on is None else thinking(is_on))
    content, reasoning, ((name, arguments),), finish = ask(client, tools=[STRICT, loose], **fields)
    assert (content, reasoning, name, finish) == ("", "a" if thought else None, "weather", "tool_calls")
    jsonschema_rs.validate(WEATHER["function"]["parameters"], arguments)


def test_a_call_that_the_reasoning_drafts_counts_once(client, says):
    call = '<tool_call>{"name": "clock"}'
    says(f"<think>{call} Good.</think>{call}</tool_call><|im_end|>")
    assert ask(client, tools=[CLOCK]) == ("", f"{call} Good.", [("clock", {})], "tool_calls")


def test_a_ban_that_leaves_the_grammar_no_token_is_named(served, monkeypatch):
    monkeypatch.setitem(served[1], "suppress_tokens", list(range(4, 448)))
    with pytest.raises(openai.BadRequestError, match="response_format: the model's generation config bans"):
        served[0].chat.completions.create(model="", messages=HELLO, response_format=FORMAT)


def test_a_strict_tool_leaves_the_model_free_to_answer(client, says):
    says("No <need>.<|im_end|>")
    assert ask(client, tools=[STRICT]) == ("No <need>.", None, [], "stop")


def random_choices(client, **fields):
    asked = {"model": "", "messages": HELLO, "temperature": 2, "n": 4, "seed": 0, "max_tokens": 200}
    return client.chat.completions.create(**asked, **thinking(False), **fields).choices


def test_random_weights_give_json_that_fits_the_schema(client):
    choices = random_choices(client, response_format=FORMAT)
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert len({choice.message.content for choice in choices}) > 1
    for choice in choices:
        jsonschema_rs.validate(SCHEMA, json.loads(choice.message.content))


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_random_weights_give_calls_that_fit_their_tools(client, choice):
    schemas, names = {"weather": WEATHER["function"]["parameters"], "clock": {"const": {}}}, set()
    ended = [
        one
        for one in random_choices(client, tools=[WEATHER, CLOCK], tool_choice=choice)
        if one.finish_reason != "length"
    ]
    for one in ended:
        assert (one.finish_reason, one.message.content) == ("tool_calls", None)
        for call in one.message.tool_calls:
            jsonschema_rs.validate(schemas[call.function.name], json.loads(call.function.arguments))
            names.add(call.function.name)
    assert names == (schemas.keys() if choice == "required" else {"weather"})


def test_the_client_parses_its_own_class(client):
    class Verdict(pydantic.BaseModel):
        is_good: bool

    answer = client.chat.completions.parse(
        model="", messages=HELLO, response_format=Verdict, reasoning_effort="none"
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def thin_png():
    PIL.Image.new("1", (300, 1)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def schema(**schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        (schema(type="array", uniqueItems=True), "response_format", "uniqueItems"),
        (schema(**{"not": {"const": 1}, "x-guidance": {"lenient": True}}), "response_format", "not"),
        (schema(**{"$ref": "other.json"}), "response_format", "can't be enforced"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "missing"),
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos", "ends the answer"),
        (
            {"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "b"}}},
            "tool_choice",
            "no such",
        ),
        ({"response_format": FORMAT | {"type": "json_object"}}, "response_format.type", "takes no schema"),
        (schema(description="a" * 2**17), "response_format", "131072 characters"),
        ({"tools": [CLOCK | {"a": "a" * 2**18}]}, "tools", "262144 bytes"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "same name"),
        ({"max_completion_tokens": 1024}, "max_completion_tokens", "1024 new ones"),
        (thinking(True)["extra_body"] | {"reasoning_effort": "none"}, "reasoning_effort", "makes it reason"),
        ({"tool_choice": "required"}, "tool_choice", "no such"),
        ({"tools": [CLOCK] * 129}, "tools", "at most 128"),
        (
            {"chat_template_kwargs": {"enable_thinkng": False}},
            "chat_template_kwargs",
            "It reads enable_thinking",
        ),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "does not read"),
        ({"top_logprobs": 2}, "top_logprobs", "needs `logprobs`"),
        ({"verbosity": "low"}, "verbosity", "does not support"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "missing"),
        ({"messages": [{**HELLO[0], "audio": {"id": "1"}}]}, "messages[0].audio", "does not support"),
        ({"messages": HELLO * 400}, "messages", "exceed the length of 1024"),
        ({"messages": image(thin_png())}, "messages[0].content[0].image_url", "67108864 pixels"),
        ({"messages": image("cat.png")}, "messages[0].content[0].image_url", "reads no file"),
        ({"messages": image("data:image/png;base64,AAAA")}, "messages[0].content[0].image_url", "no image"),
    ],
)
def test_a_refusal_names_its_field(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        client.chat.completions.create(model="", messages=HELLO, extra_body=fields)
    assert refusal.value.param == param
