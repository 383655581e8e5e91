"""The results that a file stores, by which a server checks a plan that was saved without its network."""

import functools
import json
import logging

import peft
import pytest
import torch

import trt_quant
from tests.helpers.fake_gpu import any_gpu, fake_gpu  # noqa: F401
from tests.helpers.language_models import build as build_language_model
from tests.helpers.language_models import encoder_decoder, pair
from tests.helpers.support import Function, build, mlp
from trt_quant import TrtQuantError, TrtQuantWarning
from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.common.gpu import CPU
from trt_quant.serving.warmup import get_ready, warm_up
from trt_quant.verification.expected import EXPECTED, check_expected

# ruff: noqa: F811
ROWS = trt_quant.Input(min_shape=(1, 1, 64), max_shape=(4, 8, 64))


def reloaded(compiled, folder):
    compiled.save(folder / "m.trtq")
    return trt_quant.load(folder / "m.trtq")


def passes(compiled, model):
    """Let the model itself take the plan's place."""
    checks = check_expected(artifact_of(compiled), CPU, lambda _, inputs, __: [model(inputs[0])])
    return bool(checks) and all(check.passed for check in checks)


@pytest.fixture(scope="module")
def llama():
    return pair("llama")[1]


@pytest.fixture(scope="module")
def swappable():
    model = mlp(64, 64, 32)
    return model, build(model, ROWS, lora_rank=4, lora_modules=["0", "2"])


def test_a_language_model_is_checked_in_both_profiles(llama, any_gpu, tmp_path, caplog):
    loaded = reloaded(any_gpu.know(llama), tmp_path)
    assert len(artifact_of(loaded).attachments[EXPECTED]) < 8000
    checks = check_expected(artifact_of(loaded), loaded.device)
    assert [check.name for check in checks] == ["output 0 of prefill", "output 0 of decoding"]
    with caplog.at_level(logging.INFO):
        get_ready(loaded, simulate=False)
    assert "agrees with the simulator" in caplog.text


@functools.cache
def t5():
    return build_language_model(encoder_decoder("t5"), max_length=32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["growing cache", "long cache", "encoder"])
def test_other_language_models(kind, any_gpu, tmp_path, monkeypatch):
    if kind == "encoder":
        compiled = any_gpu.build(t5)
    else:
        monkeypatch.setattr("trt_quant.verification.made_up_inputs._LARGE_ROW_BYTES", 1)
        artifact = artifact_of(any_gpu.build(lambda: pair("llama", kind == "growing cache")[1]))
        compiled = CompiledModule(artifact.replace(attachments={}))
    loaded = reloaded(compiled, tmp_path)
    checks = check_expected(artifact_of(loaded), loaded.device)
    assert all(check.passed for check in checks)
    assert {check.name.split()[-1] for check in checks} == {"prefill", "decoding", *{kind} & {"encoder"}}


@pytest.mark.parametrize(("tokens", "name"), [(4, "prefill"), (1, "decoding")])
def test_attention_that_reads_unused_slots_stops_a_server(llama, tokens, name, tmp_path):
    def fault(inputs):
        is_faulty = inputs["input_ids"].shape[1] == tokens
        return inputs | {"cache_lengths": inputs["cache_lengths"] + 9 * is_faulty}

    loaded = reloaded(llama, tmp_path)
    with fake_gpu() as gpu:
        gpu.know(llama)
        gpu.fault = fault
        with pytest.raises(TrtQuantError, match=f"output 0 of {name} differs from the simulator's"):
            get_ready(loaded, simulate=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    compiled = build_language_model("distilbert/distilgpt2", max_length=64)
    return compiled, artifact_of(reloaded(compiled, tmp_path_factory.mktemp("trained")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cache_lengths", "input_ids"])
def test_the_offset_of_trained_logits_hides_no_fault(trained, name):
    compiled, artifact = trained

    def passed(shift):
        def run(_, tensors, device):
            given = compiled.engines[0].bind([tensor.clone() for tensor in tensors])
            return compiled.engines[0].simulate([*(given | {name: given[name] + shift}).values()], device)

        return [check.passed for check in check_expected(artifact, CPU, run)]

    assert (passed(0), passed(9)) == ([True, True], [False, False])


@pytest.mark.parametrize("fault", [torch.zeros_like, lambda y: y * 2, lambda y: y.flip(0), lambda y: y[1:]])
def test_a_wrong_plan_fails(swappable, fault, tmp_path):
    model, compiled = swappable
    assert not passes(reloaded(compiled, tmp_path), lambda x: fault(model(x)))


def test_they_survive_another_adapter_and_another_save(swappable, tmp_path):
    model, compiled = swappable
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(mlp(64, 64, 32), config).save_pretrained(tmp_path)
    loaded = reloaded(compiled, tmp_path)
    loaded.load_lora(tmp_path)
    again = reloaded(loaded, tmp_path)
    assert passes(again, model)
    with fake_gpu() as gpu:
        gpu.know(compiled)
        get_ready(again, simulate=False)
        x = torch.randn(1, 2, 64)
        assert not torch.allclose(again(x).cpu(), model(x), atol=0.1)


def test_a_model_that_fails_on_made_up_inputs_is_saved_without_them(tmp_path, caplog):
    model = Function(lambda _, x: torch.linalg.cholesky_ex(x * 2, check_errors=True)[0])
    compiled = build(model, torch.eye(8))
    with pytest.warns(TrtQuantWarning, match="stores no expected results"):
        loaded = reloaded(compiled, tmp_path)
    warm_up(loaded, CPU, run_plan=lambda _, inputs, __: [inputs[0] * 2])
    assert "was not checked" in caplog.text


def test_damaged_results_are_named(swappable, tmp_path):
    artifact = artifact_of(reloaded(swappable[1], tmp_path))
    stored = json.loads(artifact.attachments[EXPECTED])
    stored["calls"][0]["inputs"][0]["shape"][0] = 10**12
    for content in (b"[", json.dumps(stored).encode()):
        with pytest.raises(TrtQuantError, match=r"expected\.json can't be read"):
            warm_up(CompiledModule(artifact.attach({EXPECTED: content})), CPU)


def test_a_large_model_is_simulated_at_its_smallest_shapes_or_not_at_all(tmp_path, monkeypatch):
    # Each row is 64 * 64 multiply-adds.
    monkeypatch.setattr("trt_quant.verification.expected._MOST_MULTIPLY_ADDS", 2 * 64 * 64)
    (call,) = json.loads(artifact_of(reloaded(build(mlp(64, 64), ROWS), tmp_path)).attachments[EXPECTED])[
        "calls"
    ]
    assert call["inputs"][0]["shape"] == [1, 1, 64]
    with pytest.warns(TrtQuantWarning, match="no expected results .* takes long to simulate"):
        loaded = reloaded(build(mlp(64, 64), torch.randn(3, 64)), tmp_path)
    assert json.loads(artifact_of(loaded).attachments[EXPECTED]) == {"calls": []}
