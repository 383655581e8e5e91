"""Packages for the Python backend in a real Triton server, called with tritonclient."""

import json
import platform
import queue
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import trt_quant
from tests.helpers import language_models
from tests.helpers.cli import run_json
from tests.helpers.language_models import eager_text, pair, tokenizer
from tests.helpers.support import Function, build, mlp
from tests.helpers.triton import triton_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the wheel is for Linux"
    ),
]
PROTOCOLS = pytest.mark.parametrize("protocol", [http, grpc], ids=["http", "grpc"])
PROMPTS = ["The ferry leaves", "Bees", "Prices rose in spring,", " é 海", "No", "Two ships"]


def segmented(self, pixels, gain):
    scores = self.layers(pixels.float() / 255)
    return {"scores": torch.lgamma(scores.abs() + 1) * gain, "best": scores.argmax(-1), "total": scores.sum()}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    rows = trt_quant.Input(min_shape=(1, 1, 32), opt_shape=(2, 4, 32), max_shape=(8, 16, 32))
    models = {"rows": mlp(32, 64, 16), "segmented": Function(segmented, layers=mlp(32, 16))}
    cut = language_models.build(pair("llama")[0], tokenizer=tokenizer(), max_engine_size=90_000)
    assert len(cut.engines) > 1
    files = {
        "rows": (build(models["rows"], rows), "--instances", "2", "--max-delay-ms", "100"),
        "segmented": (build(models["segmented"], torch.zeros(3, 32, dtype=torch.uint8), torch.ones(())),),
        "text": (pair("llama")[1],),
        "cut": (cut,),
    }
    for name, (compiled, *flags) in files.items():
        compiled.save(folder / f"{name}.trtq", simulator=True)
        flags += ["--simulate"] * (not torch.cuda.is_available())
        run_json(
            "package", str(folder / f"{name}.trtq"), "--for", "triton", "-o", str(folder / "models"), *flags
        )
    with triton_server(folder / "models") as (for_http, for_grpc, log):
        yield {http: for_http, grpc: for_grpc, "log": log, **models}


def inputs_for(protocol, **arrays):
    kinds = {name: np_to_triton_dtype(array.dtype) for name, array in arrays.items()}
    return [
        protocol.InferInput(name, list(one.shape), kinds[name]).set_data_from_numpy(one)
        for name, one in arrays.items()
    ]


def infer(served, protocol, model, **arrays):
    with protocol.InferenceServerClient(served[protocol]) as client:
        return client.infer(model, inputs_for(protocol, **arrays))


@PROTOCOLS
def test_concurrent_requests_get_their_own_answers_with_bad_ones_among_them(served, protocol):
    requests = [torch.randn(1 + n % 2, 17 if n % 5 == 4 else 3 + n % 3 // 2, 32) for n in range(30)]

    def ask(x):
        try:
            return torch.from_numpy(
                infer(served, protocol, "rows", input=x.numpy()).as_numpy("output").copy()
            )
        except InferenceServerException as error:
            return str(error)

    with ThreadPoolExecutor(15) as clients:
        answers = list(clients.map(ask, requests))
    for x, answer in zip(requests, answers, strict=True):
        if x.shape[1] > 16:
            assert "outside the compiled range" in answer
        else:
            torch.testing.assert_close(
                answer, served["rows"](x), atol=2e-3 if torch.cuda.is_available() else 1e-5, rtol=1e-3
            )
    with http.InferenceServerClient(served[http]) as client:
        (statistics,) = client.get_inference_statistics("rows")["model_stats"]
    assert max(entry["batch_size"] for entry in statistics["batch_stats"]) > 2
    assert all(f"rows_0_{instance}" in served["log"].read_text() for instance in (0, 1))


@PROTOCOLS
def test_a_model_of_which_pytorch_runs_a_part(served, protocol):
    pixels, gain = torch.randint(256, (3, 32), dtype=torch.uint8), torch.tensor(3.0)
    result = infer(served, protocol, "segmented", inputs_0=pixels.numpy(), inputs_1=gain[None].numpy())
    for name, expected in served["segmented"](pixels, gain).items():
        torch.testing.assert_close(
            torch.tensor(result.as_numpy(name)), torch.atleast_1d(expected), atol=1e-2, rtol=1e-3
        )


def text_inputs(prompt, count, **more):
    arrays = {name: np.array([value]) for name, value in more.items()}
    return inputs_for(
        grpc, text_input=np.array([prompt.encode()], object), max_tokens=np.array([count], np.int32), **arrays
    )


@pytest.mark.parametrize("model", ["text", "cut"])
def test_generation_streams_over_grpc_with_a_bad_request_among_the_good(served, model):
    arrivals, pieces, errors = queue.Queue(), {prompt: [] for prompt in PROMPTS}, []
    with grpc.InferenceServerClient(served[grpc]) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        for index, prompt in enumerate([*PROMPTS[:3], "word " * 40, *PROMPTS[3:]]):
            client.async_stream_infer(
                model, text_inputs(prompt, 8, stream=True), request_id=prompt if index != 3 else ""
            )
        unfinished = len(PROMPTS) + 1
        while unfinished:
            result, error = arrivals.get(timeout=120)
            errors += [str(error)] if error else []
            if result:
                pieces[result.get_response().id].append(result.as_numpy("text_output").item().decode())
            unfinished -= bool(error or result.as_numpy("finish_reason").item())
    assert {prompt: "".join(own) for prompt, own in pieces.items()} == {
        prompt: eager_text(pair("llama")[0], prompt, 8) for prompt in PROMPTS
    }
    assert max(map(len, pieces.values())) > 2
    assert ["exceed the length of 32" in error for error in errors] == [True]


@pytest.mark.exhaustive
@pytest.mark.skipif(np.__version__ < "2", reason="needs NumPy 2")
def test_generation_does_not_start_where_its_text_would_be_garbled(tmp_path):
    pair("llama")[1].save(tmp_path / "text.trtq", simulator=True)
    run_json(
        "package",
        str(tmp_path / "text.trtq"),
        "--for",
        "triton",
        "-o",
        str(tmp_path / "models"),
        "--simulate",
    )
    with pytest.raises(AssertionError), triton_server(tmp_path / "models", with_its_numpy=False):
        pass
    assert "pip install 'numpy<2'" in (tmp_path / "triton.log").read_text()


def test_generation_over_http(served):
    def post(route, **body):
        request = urllib.request.Request(
            f"http://{served[http]}/v2/models/text/{route}", json.dumps(body).encode()
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as answer:
            return answer.read().decode()

    expected = eager_text(pair("llama")[0], "Q:Bees A:", 6)
    assert json.loads(post("generate", text_input="Bees", max_tokens=6, chat=True))["text_output"] == expected
    events = post("generate_stream", text_input="Bees", max_tokens=6, chat=True, stream=True).split("data: ")[
        1:
    ]
    assert "".join(json.loads(event)["text_output"] for event in events) == expected
    schema = {"type": "array", "items": {"enum": ["é", 2]}, "minItems": 2, "maxItems": 2}
    asked = {"text_input": "Bees", "json_schema": json.dumps(schema), "temperature": 2.0, "logprobs": True}
    found = json.loads(post("generate", **asked, top_k=0, min_p=0.0, repetition_penalty=1.1))
    assert set(json.loads(found["text_output"])) <= {"é", 2}
    assert (found["finish_reason"], max(found["token_logprobs"]) < 0) == ("stop", True)
    asked = {"text_input": "Bees", "max_tokens": 3, "logit_bias": '{"0": 100}'}
    ends = [json.loads(post("generate", **asked, ignore_eos=one))["finish_reason"] for one in (False, True)]
    assert ends == ["stop", "length"]
