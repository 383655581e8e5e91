"""`export`, and the warning of `save` about another format's suffix."""

import collections
import errno
import json
import os

import pytest
import torch
import transformers

import trt_quant
from tests.helpers.cli import error_of, run_json
from tests.helpers.compiled_models import ROWS, plain, segmented
from tests.helpers.language_models import causal, encoder_decoder
from tests.helpers.support import Function, build, build_for_this_gpu, decibels, mlp
from trt_quant import TrtQuantError, TrtQuantWarning
from trt_quant.api.compiled import artifact_of
from trt_quant.runtime.stock import as_stock_module
from trt_quant.saving.export import write_program
from trt_quant.upstream import torch_tensorrt

CPU = torch.device("cpu")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it tests what happens without a GPU")


def exported(compiled, path):
    compiled.export(path)
    assert path.read_bytes() == compiled.engines[0].plan
    return json.loads(path.with_name(f"{path.name}.json").read_text())


def test_the_description_says_how_to_bind_a_call(tmp_path):
    def forward(self, pair, unused, gain):
        total = (pair[0] + pair[1]) * gain
        return {"total": total, "more": (total.sum(1).half(), None)}

    compiled = build(Function(forward), (ROWS, ROWS), torch.ones(2), 3.0)
    found = exported(compiled, tmp_path / "model.engine")
    (first, second), unused, gain = found["arguments"].values()
    assert (unused, gain, found["returns"]["more"][1]) == (None, {"fixed": 3.0}, {"fixed": None})
    bounds = {"min": [1, 32], "opt": [4, 32], "max": [8, 32]}
    assert found["profiles"] == [{first: bounds, second: bounds}]
    # The network is the plan's own account of its tensors.
    x = torch.randn(3, 32)
    results = trt_quant.simulator.run(compiled.engines[0].network, {first: x, second: 2 * x})
    torch.testing.assert_close(results[found["returns"]["total"]], 9 * x)
    outputs, rows = {one["name"]: one for one in found["outputs"]}, found["inputs"][0]["shape"][0]
    name = found["returns"]["more"][0]
    assert outputs[name] == {"name": name, "dtype": "float16", "shape": [rows]}


@pytest.mark.slow
def test_a_decoding_step_has_two_profiles_and_updates_its_cache(tmp_path):
    compiled = trt_quant.compile_language_model(causal("llama"), max_length=16, target="sm89")
    found = exported(compiled, tmp_path / "step.plan")
    assert [profile["input_ids"]["max"][1] > 1 for profile in found["profiles"]] == [True, False]
    updated = {one["updates"] for one in found["outputs"] if "updates" in one}
    assert updated
    assert updated < {one["name"] for one in found["inputs"]}
    with pytest.raises(TrtQuantError, match="decoding step"):
        compiled.export(tmp_path / "step.pt2")


@pytest.mark.slow
def test_an_encoder_decoder_is_two_plans(tmp_path):
    compiled = trt_quant.compile_language_model(encoder_decoder("t5"), max_length=16, target="sm89")
    with pytest.raises(TrtQuantError, match="is 2 plans"):
        compiled.export(tmp_path / "t5.engine")


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (lambda: segmented()[1], "m.engine", r"is 2 plans, and PyTorch runs aten\.lgamma.*\.pt2"),
        (lambda: build(mlp(32, 8), ROWS, lora_rank=2), "m.engine", "adapter's weights are not in the plan"),
        (lambda: plain()[1], "m.onnx", r"End it in \.engine"),
        pytest.param(lambda: plain()[1], "m.pt2", "needs an NVIDIA GPU", marks=needs_no_gpu),
    ],
)
def test_a_refusal_leaves_the_earlier_file(tmp_path, make, name, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(TrtQuantError, match=message):
        make().export(tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk_leaves_both_earlier_files(tmp_path, monkeypatch, writes):
    compiled, left = plain()[1], iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("m.plan", "m.plan.json"):
        (tmp_path / name).write_text("earlier")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(TrtQuantError, match="No space"):
        compiled.export(tmp_path / "m.plan")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"] * 2


def test_the_command(tmp_path):
    compiled, file, plan = plain()[1], tmp_path / "m.trtq", tmp_path / "m.ENGINE"
    compiled.save(file)
    assert run_json("export", file, "-o", plan) == {"files": [str(plan), f"{plan}.json"]}
    assert plan.read_bytes() == compiled.engines[0].plan
    assert "saved engine too" in error_of("export", file.rename(plan), "-o", plan)


@pytest.mark.parametrize("suffix", [".engine", ".PT2", ".onnx", ".safetensors"])
def test_save_warns_of_another_formats_suffix(tmp_path, suffix):
    with pytest.warns(TrtQuantWarning, match=r"suffix promises.*export"):
        plain()[1].save(tmp_path / f"m{suffix}")
    assert trt_quant.load(tmp_path / f"m{suffix}").engines


Pair = collections.namedtuple("Pair", "first second")


def test_a_program_keeps_its_ranges_and_returns_plain_containers(tmp_path):
    """PyTorch stands in for the plan here, which only a GPU can load."""

    def forward(self, x, y, gain):
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=(x + y) * gain), Pair(None, None)

    rows = trt_quant.Input(min_shape=(1, 32), opt_shape=(1, 32), max_shape=(8, 32))
    build(Function(forward), rows, rows, 2.0).save(tmp_path / "m.trtq")
    program, plan = (
        artifact_of(trt_quant.load(tmp_path / "m.trtq")).main,
        Function(lambda _, x, y: (x + y) * 2),
    )
    write_program(program, tmp_path / "m.pt2", lambda one: as_stock_module(one, CPU, lambda _: plan), CPU)
    module = torch.export.load(tmp_path / "m.pt2").module()
    for x in (torch.randn(1, 32), torch.randn(8, 32)):
        torch.testing.assert_close(module(x, x, 2.0), ({"logits": 4 * x}, (None, None)))
    with pytest.raises((AssertionError, RuntimeError), match="<= 8"):
        module(torch.ones(9, 32), torch.ones(9, 32), 2.0)


@pytest.mark.gpu
def test_torch_tensorrt_loads_the_program(tmp_path):
    compiled, x = build_for_this_gpu(segmented()[0], ROWS, 2.0), torch.randn(7, 32, device="cuda")
    compiled.export(tmp_path / "m.pt2")
    result = torch_tensorrt.load(str(tmp_path / "m.pt2")).module()(x, 2.0)
    assert decibels(compiled(x, 2.0)["scores"], result["scores"]) > 70
