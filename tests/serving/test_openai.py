"""``trt-quant serve``, called with the real openai client."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import trt_quant
from tests.helpers.cli import run
from tests.helpers.language_models import MAX_BATCH, MAX_LENGTH, VOCABULARY, eager_text, pair, tokenizer
from tests.helpers.serving import client_for, metric, plain_client, serving, wait_for
from tests.helpers.support import mlp
from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.generation.preprocessors import pack_tokenizer
from trt_quant.runtime.engine import Engine
from trt_quant.serving.scheduler import Scheduler

PROMPTS = ["The ferry leaves", "Bees", "Prices rose in spring,", " é 海", "No", "Two ships", "a", "Rain fell"]
# A GPU multiplies FP32 matrices in TF32, which has 10 bits.
CLOSE = 5e-2 if torch.cuda.is_available() else 1e-4


@pytest.fixture(scope="module")
def address():
    with serving(pair("llama")[1], max_request_bytes=4096) as address:
        yield address


@pytest.fixture
def client(address):
    return client_for(address)


def expected(prompt, count):
    return eager_text(pair("llama")[0], prompt, count)


def complete(client, prompt, count, **options):
    answer = client.completions.create(model="tiny", prompt=prompt, max_tokens=count, **options)
    return (
        "".join(part.choices[0].text for part in answer) if options.get("stream") else answer.choices[0].text
    )


@pytest.fixture
def gate(monkeypatch):
    """Holds each step until the test releases it, or opens the gate."""
    steps, name = threading.Semaphore(0), "run" if torch.cuda.is_available() else "simulate"
    run_engine = getattr(Engine, name)
    monkeypatch.setattr(Engine, name, lambda *arguments: steps.acquire(timeout=60) and run_engine(*arguments))
    yield steps
    steps.release(10**6)


def test_completions(client):
    answer = client.completions.create(model="tiny", prompt=PROMPTS[:2], max_tokens=5)
    assert [choice.text for choice in answer.choices] == [expected(prompt, 5) for prompt in PROMPTS[:2]]
    assert {choice.finish_reason for choice in answer.choices} == {"length"}
    read = sum(len(tokenizer()(prompt).input_ids) for prompt in PROMPTS[:2])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (read, 10)
    assert complete(client, tokenizer()("Bees").input_ids, 5) == expected("Bees", 5)


def test_the_model_is_listed_and_found_by_its_name(client):
    assert list(client.models.list()) == [client.models.retrieve("tiny")]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.models.retrieve("some/other")


def test_idle_fields_and_bookkeeping_are_taken(client):
    """Every field that the client knows, as null, and those that have another value that asks for nothing."""
    idle = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "top_logprobs": 0,
        "n": 1,
    }
    idle |= {
        "logprobs": False,
        "logit_bias": {},
        "stop": [],
        "stream_options": {"include_obfuscation": False},
    }
    idle |= {
        "user": "a",
        "metadata": {"a": "b"},
        "safety_identifier": "a",
        "store": True,
        "modalities": ["text"],
    }
    for route, kind, asked, prompt in (
        (client.chat.completions, chat_params, {"messages": [{"role": "user", "content": "a"}]}, "Q:a A:"),
        (client.completions, completion_params, {"prompt": "a"}, "a"),
    ):
        for fields in (dict.fromkeys(kind.CompletionCreateParamsBase.__annotations__), idle):
            (choice,) = route.create(
                model="tiny", **asked, extra_body=fields | asked | {"max_tokens": 2}
            ).choices
            assert (choice.text if "prompt" in asked else choice.message.content) == expected(prompt, 2)


def test_echo_scores_the_prompt_as_transformers_does(client):
    prompt = "Two é 海 ships"
    (choice,) = client.completions.create(
        model="tiny", prompt=prompt, max_tokens=2, echo=True, logprobs=3
    ).choices
    ids = pair("llama")[0].generate(tokenizer()(prompt, return_tensors="pt").input_ids, max_new_tokens=2)
    wanted, found = pair("llama")[0](ids).logits[0, :-1].log_softmax(-1), choice.logprobs
    assert (choice.text, found.token_logprobs[0], found.top_logprobs[0]) == (
        prompt + expected(prompt, 2),
        None,
        None,
    )
    assert found.token_logprobs[1:] == pytest.approx(
        wanted.gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=CLOSE
    )
    tops = torch.tensor([list(top.values())[:3] for top in found.top_logprobs[1:]])
    torch.testing.assert_close(tops, wanted.topk(3).values, atol=CLOSE, rtol=0)
    places = list(zip(found.tokens, found.text_offset, strict=True))[:-2]
    assert ("bytes:\\xe6", prompt.index("海")) in places
    assert all(prompt.startswith(token, at) for token, at in places if not token.startswith("bytes:"))


def test_a_prompt_that_fills_its_row_can_be_scored(client):
    ids = list(range(1, MAX_LENGTH + 1))
    (choice,) = client.completions.create(
        model="tiny", prompt=ids, max_tokens=0, echo=True, logprobs=0
    ).choices
    assert (len(choice.logprobs.tokens), choice.text) == (MAX_LENGTH, tokenizer().decode(ids))
    wanted = pair("llama")[0].generate(torch.tensor([ids[:9]]), max_new_tokens=3)[0, 9:]
    assert complete(client, ids[:9], 3) == tokenizer().decode(wanted)


def test_n_choices_differ_and_repeat_with_their_seed(client):
    asked = {"model": "tiny", "prompt": PROMPTS[:2], "max_tokens": 4, "n": 3, "temperature": 2, "seed": 1}
    answer, streamed = client.completions.create(**asked), [""] * 6
    for chunk in client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in answer.choices] == streamed
    assert len(set(streamed)) == 6
    assert answer.usage.prompt_tokens == sum(len(tokenizer()(one).input_ids) for one in PROMPTS[:2])


def test_the_end_token_can_be_forced_scored_and_ignored(client):
    asked = {"model": "tiny", "prompt": "a", "max_tokens": 3, "logit_bias": {"0": 100}, "logprobs": 0}
    (ended,) = client.completions.create(**asked).choices
    (going,) = client.completions.create(**asked, extra_body={"ignore_eos": True}).choices
    assert (ended.finish_reason, ended.text, ended.logprobs.tokens) == ("stop", "", ["<end>"])
    assert (going.finish_reason, going.text, going.logprobs.tokens) == ("length", "", ["<end>"] * 3)


def test_chat_whole_and_streamed(client):
    asked = {"model": "tiny", "messages": [{"role": "user", "content": [{"type": "text", "text": "Bees"}]}]}
    message = client.chat.completions.create(**asked, max_completion_tokens=8).choices[0].message
    assert (message.role, message.content) == ("assistant", expected("Q:Bees A:", 8))
    *chunks, last = client.chat.completions.create(
        **asked, max_tokens=8, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == message.content
    assert (len(chunks) > 2, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == (
        True,
        "length",
        8,
    )


def test_rows_join_and_leave_and_no_answer_depends_on_another(client):
    requests = [(prompt, 2 + 3 * (n % 4), n % 2 == 0) for n, prompt in enumerate(PROMPTS * 2)]
    sampled = complete(client, "Bees", 10, temperature=1.5, seed=3)
    with ThreadPoolExecutor(len(requests) + 1) as clients:
        again = clients.submit(complete, client, "Bees", 10, temperature=1.5, seed=3)
        answers = list(clients.map(lambda one: complete(client, *one[:2], stream=one[2]), requests))
    assert answers == [expected(*request[:2]) for request in requests]
    assert again.result() == sampled != expected("Bees", 10)


def test_a_row_can_be_used_to_its_last_slot(client):
    count = MAX_LENGTH - len(tokenizer()("a").input_ids)
    assert complete(client, "a", count) == expected("a", count)


def test_a_stop_string_is_left_out(client):
    whole = expected("Bees", 12)
    stop = next(whole[n : n + 2] for n in range(2, len(whole)) if whole[n : n + 2].isascii())
    for stream in (False, True):
        assert complete(client, "Bees", 12, stop=[stop], stream=stream) == whole.partition(stop)[0]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "word " * 40}, 400, "exceed the length of 32"),
        ({"prompt": "a", "max_tokens": 32}, 400, "32 new ones"),
        ({"prompt": [1, 320]}, 400, "outside the vocabulary"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "\udcff"}, 400, "prompt"),
        ({"prompt": "a", "n": 129}, 400, "n: Input should be less than or equal to 128"),
        ({"prompt": "a", "stop": ["a"] * 17}, 400, "stop: List should have at most 16 items"),
        ({"prompt": ["a"] * 261}, 400, "prompt: it asks for 261 answers, and the server holds 260"),
        ({"prompt": [[1], [2, "a"]]}, 400, "prompt[1][1]: Input should be a valid integer"),
        (
            {"prompt": "a", "logit_bias": {"320": 1}},
            400,
            "logit_bias: it has a token outside the vocabulary of 320",
        ),
        ({"prompt": "a", "best_of": 2}, 400, "best_of: "),
        ({"prompt": "word " * 700}, 400, "prompt: over "),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix: this server does not support it"),
        ({"prompt": "a" * 5000}, 413, "more than 4096 bytes"),
        ("{", 400, "JSON"),
    ],
)
def test_bad_requests(address, body, status, message):
    with plain_client(address) as client:
        content = body if isinstance(body, str) else json.dumps(body)
        answer = client.post("/v1/completions", content=content, headers={"content-type": "application/json"})
    assert answer.status_code == status
    error = answer.json()["error"]
    assert message in error["message"]
    assert error["code"]
    assert (
        error["param"] is None
        if isinstance(body, str) or status == 413
        else error["message"].startswith(error["param"])
    )


def test_a_body_with_no_stated_length_is_cut_off_too(address):
    with plain_client(address) as client:
        assert client.post("/v1/completions", content=iter([b" " * 3000] * 2)).status_code == 413
        assert "no such route" in client.post("/v1/embeddings", json={"input": "a"}).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_row(address, gate, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 30, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json"
    gone = 'trt_quant_requests_total{route="/v1/completions",status="499"}'
    before = metric(address, gone)
    closed = metric(address, "process_open_fds")
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: metric(address, "trt_quant_requests_running") == 1)
    wait_for(lambda: metric(address, "process_open_fds") <= closed)
    gate.release(2)
    wait_for(lambda: metric(address, "trt_quant_requests_running") == 0)
    assert metric(address, gone) == before + 1


def test_the_key_and_the_queues_limit(gate):
    with serving(pair("llama")[1], api_key="sesame", max_queue=1) as address, plain_client(address) as plain:
        assert [plain.get(route).status_code for route in ("/health", "/metrics", "/v1/models")] == [
            200,
            401,
            401,
        ]
        with pytest.raises(openai.AuthenticationError):
            complete(client_for(address, "wrong"), "a", 1)
        client = client_for(address, "sesame")
        with pytest.raises(openai.BadRequestError, match="Send fewer"):
            complete(client, ["a"] * (MAX_BATCH + 2), 1)
        filling = client.completions.create(
            model="tiny", prompt=["a"] * (MAX_BATCH + 1), max_tokens=1, stream=True
        )
        with pytest.raises(openai.RateLimitError):
            complete(client, "a", 1)
        gate.release(10**6)
        assert len(list(filling)) == MAX_BATCH + 1


def test_metrics_count_every_failure_and_time_the_first_token(monkeypatch):
    def fail(*_):
        raise RuntimeError("a secret")

    failed = 'trt_quant_requests_total{route="/v1/completions",status="500"}'
    with serving(pair("llama")[1]) as address:
        client = client_for(address)
        complete(client, ["a", "b"], 2)
        for owner, name in (
            (Engine, "run" if torch.cuda.is_available() else "simulate"),
            (Scheduler, "submit"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, fail)
                for stream in (False, True):
                    with pytest.raises(openai.APIError, match="See the server's log"):
                        complete(client, "a", 2, stream=stream)
        assert (metric(address, failed), metric(address, "trt_quant_time_to_first_token_seconds_count")) == (
            4,
            2,
        )
        assert complete(client, "a", 2) == expected("a", 2)


def test_a_growing_cache_takes_turns():
    with serving(pair("llama", growing_cache=True)[1]) as address, ThreadPoolExecutor(3) as clients:
        answers = list(clients.map(lambda prompt: complete(client_for(address), prompt, 4), PROMPTS[:3]))
    assert answers == [expected(prompt, 4) for prompt in PROMPTS[:3]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_what_the_command_refuses(tmp_path):
    pair("llama")[1].save(file := str(tmp_path / "m.trtq"))
    trt_quant.compile(mlp(4, 4), [torch.ones(1, 4)], target="sm120").save(
        other := str(tmp_path / "o.trtq"), True
    )
    assert "needs an NVIDIA GPU" in run("serve", file, "--port", "0").err
    assert "without its network" in run("serve", file, "--port", "0", "--simulate").err
    assert "neither a language model" in run("serve", other, "--port", "0", "--simulate").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "can't listen there" in run("serve", file, "--port", str(taken.getsockname()[1])).err


def test_a_tokenizer_that_marks_spaces_and_normalizes():
    """As Llama 2's, it also begins with a token of its own."""
    words = ["<unk>", "<s>", "▁café", "▁in", *(f"▁w{n}" for n in range(VOCABULARY - 4))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    own = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template="{{ messages[0].content }}"
    )
    with serving(CompiledModule(artifact_of(pair("llama")[1]).attach(pack_tokenizer(own)))) as address:
        client, asked = client_for(address), {"model": "", "max_tokens": 2, "logit_bias": {"3": 100}}
        prompts = ["cafe\u0301 ?? in"], [[2, 3]], [""]
        found = [
            client.completions.create(prompt=one, echo=True, logprobs=0, **asked).choices[0]
            for one in prompts
        ]
        asked["messages"] = [{"role": "user", "content": "in"}]
        assert client.chat.completions.create(**asked).choices[0].message.content == "in in"
        with pytest.raises(openai.BadRequestError, match="can't read this model's tokenizer"):
            client.chat.completions.create(**asked, response_format={"type": "json_object"})
    assert [(one.text, one.logprobs.text_offset[-3:]) for one in found] == [
        ("cafe\u0301 ?? in in in", [8, 11, 14]),
        ("café in in in", [4, 7, 10]),
        ("in in", [0, 0, 2]),
    ]
