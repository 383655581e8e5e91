"""``trt-quant serve``, called with the real openai client."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import trt_quant
from tests.helpers.cli import run, run_json
from tests.helpers.language_models import IDS, MAX_BATCH, MAX_LENGTH, causal, eager_text, pair, tokenizer
from tests.helpers.serving import client_for, metric, plain_client, serving
from tests.helpers.support import mlp
from trt_quant.runtime.engine import Engine
from trt_quant.serving.sampling import Sampler, Sampling, TextStream

PROMPTS = ["The ferry leaves", "Bees", "Prices rose in spring,", " é 海", "No", "Two ships", "a", "Rain fell"]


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


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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
    assert [model.id for model in client.models.list()] == ["tiny"]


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


def test_a_stream_never_sends_half_a_character():
    ids, stream = tokenizer()("海 é 🚢!").input_ids, TextStream(tokenizer(), [], ["never"])
    pieces = [stream.add(token, is_last=False) for token in ids]
    assert ("".join(pieces), "" in pieces) == ("海 é 🚢!", True)


@pytest.mark.parametrize("prompt", ["a", "a海海"])
def test_characters_that_a_tokenizer_spells_in_bytes_come_out_whole(prompt):
    """As those of Llama 2, Mistral and Gemma do with rare ones."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    spelling, text = transformers.PreTrainedTokenizerFast(tokenizer_object=backend), "海海海🚢é🚢海éé海a"
    stream = TextStream(spelling, spelling(prompt).input_ids, [])
    assert "".join(stream.add(token, is_last=False) for token in spelling(text).input_ids) == text


@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_stream_cleans_up_spaces_as_its_tokenizer_does(cleans_up):
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in ("?", "▁a", "▁do", "▁n't", "▁.")], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=cleans_up
    )
    stream = TextStream(words, [1], [])
    text = "a" + "".join(stream.add(token, is_last=False) for token in (2, 3, 4))
    assert text == words.decode([1, 2, 3, 4]) == ("a don't." if cleans_up else "a do n't .")


def test_a_stray_or_unfinished_byte_is_one_replacement_character():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    stream = TextStream(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), [256], [])
    pieces = [stream.add(token, is_last=False) for token in (*"é".encode(), 0xFF, 256, 256)]
    assert "".join(pieces) + stream.add(0xE6, is_last=True) == "é\ufffdaa\ufffd"


@pytest.mark.parametrize("prompt", ["a\na\ufffd", "\ufffd" * 9, "a\na海"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_prompt_that_ends_in_a_broken_character_is_not_sent_back(prompt, cut):
    ids = tokenizer()(prompt).input_ids
    stream = TextStream(tokenizer(), ids[: len(ids) - cut], ["\n"])
    answer = tokenizer()(" and so on", add_special_tokens=False).input_ids
    assert "".join(stream.add(token, is_last=False) for token in answer) == " and so on"


def test_the_checkpoints_rules_pick_the_tokens_that_transformers_picks():
    model, prompt = causal(num_hidden_layers=1), IDS[:1, :1]

    def generated(**config):
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=4, **config)[0, 1:].tolist()

    plain = generated()
    for config in (
        {"forced_bos_token_id": 0, "eos_token_id": 1},
        {"suppress_tokens": plain[1:2]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3]]},
        {"min_new_tokens": 4, "eos_token_id": plain[1]},
        {"sequence_bias": [[[7], 99.0]], "no_repeat_ngram_size": 2},
        {"suppress_tokens": plain[:1], "do_sample": True, "temperature": 9.0, "min_p": 1.0},
    ):
        sampler, tokens = Sampler(Sampling(), config, prompt[0].tolist()), []
        for _ in range(4):
            logits = model(torch.tensor([prompt[0].tolist() + tokens])).logits[0, -1]
            tokens.append(sampler.pick(logits, tokens))
        assert tokens == generated(**config) != plain, config


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "word " * 40}, 400, "exceed the length of 32"),
        ({"prompt": "a", "max_tokens": 32}, 400, "32 new ones"),
        ({"prompt": [1, 320]}, 400, "outside the vocabulary"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "\udcff"}, 400, "prompt"),
        ({"prompt": "a", "n": 2}, 400, "n: "),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "tools": []}, 400, "tools: this server does not support it"),
        ({"prompt": "a" * 5000}, 413, "more than 4096 bytes"),
        ("{", 400, "JSON"),
    ],
)
def test_bad_requests(address, body, status, message):
    with plain_client(address) as client:
        content = body if isinstance(body, str) else json.dumps(body)
        answer = client.post("/v1/completions", content=content, headers={"content-type": "application/json"})
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


def test_a_body_with_no_stated_length_is_cut_off_too(address):
    with plain_client(address) as client:
        assert client.post("/v1/completions", content=iter([b" " * 3000] * 2)).status_code == 413
        assert "no such route" in client.post("/v1/embeddings", json={"input": "a"}).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_row(address, gate, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 30, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json"
    closed = metric(address, "process_open_fds")
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: metric(address, "trt_quant_requests_running") == 1)
    wait_for(lambda: metric(address, "process_open_fds") <= closed)
    gate.release(2)
    wait_for(lambda: metric(address, "trt_quant_requests_running") == 0)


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


@pytest.mark.slow
def test_the_command_serves_embeddings_on_loopback(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, file = "sentence-transformers/all-MiniLM-L6-v2", str(tmp_path / "minilm.trtq")
    run_json("compile", name, "--simulator", "-o", file)
    command = [
        sys.executable,
        "-m",
        "trt_quant",
        "serve",
        file,
        "--port",
        "0",
        *["--simulate"] * (not torch.cuda.is_available()),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1].removesuffix("/v1")
            assert address.startswith("http://127.0.0.1:")
            client = client_for(address)
            found = client.embeddings.create(model="minilm", input=PROMPTS + PROMPTS[:3])
            with pytest.raises(openai.BadRequestError, match="tokens, but the model takes"):
                client.embeddings.create(model="minilm", input="word " * 600)
        finally:
            server.terminate()
    wanted = SentenceTransformer(name, device="cpu").encode(PROMPTS + PROMPTS[:3], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([one.embedding for one in found.data]), wanted, atol=2e-3, rtol=0)
