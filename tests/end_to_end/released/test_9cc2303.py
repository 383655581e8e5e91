"""Files that release 9cc2303 wrote. If a test here fails, mend the reader and leave the file alone."""

import copy
import hashlib
import io
import lzma
import runpy
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from google.protobuf import json_format, text_format
from safetensors.torch import load_file
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from tritonclient.grpc.model_config_pb2 import ModelConfig
from ts.model_loader import TsModelLoader

import trt_quant
from tests.helpers.pt2e import formats, prepared
from tests.helpers.serving import plain_client, serving
from tests.helpers.support import assert_verified, build, decibels
from tests.helpers.torchserve import ask

FOLDER = Path(__file__).parent / "fixtures" / "9cc2303"
EXPECTED = load_file(FOLDER / "expected.safetensors")
IDS, X = EXPECTED["ids"], EXPECTED["x"]


def unpickled(name):
    return torch.load(
        io.BytesIO(lzma.decompress((FOLDER / f"{name}.pt.xz").read_bytes())), weights_only=False
    )


def assert_as_released(actual, name):
    # Other processors sum in another order, which can flip a rounded activation.
    assert decibels(EXPECTED[name], actual) > (50 if "w8a8" in name or "own-layout" in name else 90)


def assert_takes_an_adapter(model, name):
    """An adapter is for the float model, so it is right only if the channel factors were read."""
    part = model.model.layers[0].mlp if name == "compressed-tensors" else model.transformer.h[0].mlp
    compiled = build(part, X.to(model.dtype), lora_rank=2)
    compiled.load_lora(FOLDER / f"{name}.lora.safetensors", 0.01)
    assert_as_released(compiled.simulate(X.to(model.dtype)), f"{name}.lora")


@pytest.fixture
def mlp():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).eval()
    model.load_state_dict(load_file(FOLDER / "mlp.safetensors"))
    return model


def test_the_files_are_the_originals():
    files = [path for path in FOLDER.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files)))
    assert digest.hexdigest().startswith("ee2ad2bdc4daa8e1")


@pytest.mark.parametrize("name", ["compressed-tensors", "own-layout"])
def test_a_checkpoint_keeps_its_weights_tables_and_channel_factors(name):
    model = trt_quant.from_pretrained(FOLDER / name)
    assert_as_released(model(IDS).logits, name)
    assert "weight" not in dict(model.get_input_embeddings().named_parameters()) or name == "own-layout"
    assert_takes_an_adapter(model, name)


def test_a_checkpoint_keeps_the_quantizers_of_residual_blocks():
    model = trt_quant.from_pretrained(FOLDER / "own-layout-blocks")
    assert_as_released(model(EXPECTED["pixels"].to(model.dtype)).logits, "own-layout-blocks")


@pytest.mark.parametrize("recipe", ["int4", "w8a8"])
def test_a_file_with_a_record_verifies_against_the_float_model(recipe, mlp, tmp_path):
    compiled = trt_quant.load(FOLDER / f"record-{recipe}.trtq")
    assert_as_released(compiled.simulate(X), f"record-{recipe}")
    assert_verified(mlp, compiled, X)
    compiled.save(tmp_path / "again.trtq", simulator=True)
    assert_verified(mlp, trt_quant.load(tmp_path / "again.trtq"), X)


def test_a_choice_file_gives_the_model_that_it_did(mlp):
    assert_as_released(trt_quant.autoquant(mlp, choice=FOLDER / "choice.json")(X), "autoquant")


@pytest.mark.parametrize("name", ["quantized-int4", "quantized-w8a8", "autoquant"])
def test_a_pickled_quantized_model_computes_and_keeps_its_record(name, mlp, tmp_path):
    model = copy.deepcopy(unpickled(name))
    assert_as_released(model(X), name)
    build(model, X).save(tmp_path / "model.trtq", simulator=True)
    assert_verified(mlp, trt_quant.load(tmp_path / "model.trtq"), X)


@pytest.mark.parametrize("name", ["quantized-llama", "loaded-llama"])
def test_a_pickled_language_model_keeps_its_channel_factors(name):
    model = unpickled(name)
    assert_as_released(model(IDS).logits, "compressed-tensors")
    assert_takes_an_adapter(model, "compressed-tensors")


def test_a_pickled_language_model_still_saves_itself(tmp_path):
    unpickled("quantized-llama").save_pretrained(tmp_path)
    model = trt_quant.from_pretrained(tmp_path)
    assert_as_released(model(IDS).logits, "compressed-tensors")
    assert_takes_an_adapter(model, "compressed-tensors")


def test_pickled_transposed_weights_experts_and_sentence_heads():
    assert_as_released(unpickled("quantized-gpt2")(IDS).logits, "own-layout")
    assert_as_released(unpickled("quantized-experts")(IDS).logits, "quantized-experts")
    assert_as_released(unpickled("loaded-sentences")(IDS).sentence_embedding, "loaded-sentences")


def test_a_pickled_compiled_module_simulates_verifies_and_saves(mlp, tmp_path):
    compiled = unpickled("compiled")
    compiled.save(tmp_path / "model.trtq", simulator=True)
    for one in (compiled, trt_quant.load(tmp_path / "model.trtq")):
        assert_as_released(one.simulate(X), "record-w8a8")
        assert_verified(mlp, one, X)
        assert (one.dtype, one.report.targets) == (torch.float32, ["sm120"])


def test_a_pickle_of_a_loaded_file_simulates():
    result = unpickled("loaded-file").simulate(X, gain=1.5)
    torch.testing.assert_close(result.last_hidden_state, X * 1.5 + 1)


def test_a_pickled_compiled_language_model_generates_and_has_the_released_routes():
    compiled = unpickled("language-model")
    assert torch.equal(compiled.generate(IDS[:1] + 1, 4, simulate=True), EXPECTED["language-model"])
    assert compiled.simulate(IDS[:1] + 1).logits[0, -1].argmax() == EXPECTED["language-model"][0, 12]
    if torch.cuda.is_available():
        pytest.skip("the server would run the plan, which is blank")
    bodies = {
        "completions": {"prompt": "a"},
        "chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    }
    with serving(compiled) as address, plain_client(address) as client:
        assert [client.get(route).status_code for route in ("/health", "/metrics", "/v1/models")] == [200] * 3
        for route, body in bodies.items():
            assert (
                client.post(f"/v1/{route}", json={"model": "tiny", "max_tokens": 1, **body}).status_code
                == 200
            )
        assert "This model has no such route" in client.post("/v1/embeddings", json={}).text


def test_pickled_results_keep_their_values():
    for result, released in unpickled("results").values():
        assert {name: result.to_dict()[name] for name in released} == released
        assert repr(result)
    assert unpickled("input").max_shape == (4, 2)


def test_a_pickled_quantizer_and_its_observers(mlp):
    graph = prepared(mlp, X, quantizer=unpickled("quantizer"))
    graph(X)
    assert formats(convert_pt2e(graph)) == {"1": "fp8", "3": "int8"}
    for observers in unpickled("observers").values():
        assert [observer(X).shape for observer in observers] == [X.shape] * 4


def test_a_torchserve_archive_answers(tmp_path, monkeypatch):
    zipfile.ZipFile(FOLDER / "engine.mar").extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        service = TsModelLoader().load("engine", str(tmp_path), "handler.py", None, 4)
    finally:
        sys.modules.pop("handler", None)
    # Its layer is 2 a - 3 b + 0.5.
    assert ask(service, [[1, 1]], [[4, 2]]) == [(200, [[-0.5]]), (200, [[2.5]])]


def test_a_triton_repository_answers(monkeypatch):
    # This module exists only inside Triton. `test_triton_server.py` runs the real one.
    backend = types.SimpleNamespace(
        get_input_tensor_by_name=dict.get,
        Tensor=types.SimpleNamespace(from_dlpack=lambda name, tensor: (name, tensor.tolist())),
        InferenceResponse=dict,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", backend)
    folder = FOLDER / "triton" / "engine"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    model = runpy.run_path(folder / "1" / "model.py")["TritonPythonModel"]()
    model.initialize(
        {
            "model_config": json_format.MessageToJson(config, preserving_proto_field_name=True),
            "model_instance_kind": "CPU",
            "model_repository": str(folder),
            "model_version": "1",
        }
    )
    assert model.execute([{"input": torch.tensor([[4.0, 2.0]])}]) == [{"output": [[2.5]]}]
