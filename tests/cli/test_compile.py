import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import trt_quant
from tests.helpers.checkpoints import IDS, tiny
from tests.helpers.cli import error_of, run, run_json
from tests.helpers.support import decibels
from trt_quant.data.example_inputs import inputs_for
from trt_quant.signature.shapes import InputShape, Range, Shapes

GPTQ = Path(__file__).parents[1] / "checkpoints/data/gptq-int4"
HERE = ("--target", "sm120")


def ranges(entries):
    return {entry["name"]: (entry["dtype"], entry["min_shape"], entry["max_shape"]) for entry in entries}


@pytest.fixture(scope="module")
def encoder(checkpoint, tmp_path_factory):
    file = tmp_path_factory.mktemp("encoder") / "bert.trtq"
    return file, run("compile", checkpoint("bert"), "-o", file, "--simulator", *HERE, "--json")


def test_an_encoder_takes_what_its_tokenizer_gives(encoder, checkpoint):
    file, result = encoder
    assert (result.code, result.err) == (0, "")
    stages = [stage for stage in result.stages if ": " not in stage]
    assert stages == ["load", "export", "lower", "convert", "build", "save"]
    tokens = ("int64", [1, 1], [8, 32])
    names = ("input_ids", "attention_mask", "token_type_ids")
    assert ranges(json.loads(result.out)["inputs"]) == dict.fromkeys(names, tokens)
    for ids in (IDS, IDS[:1, :1]):
        inputs = dict(zip(names, (ids, (ids % 5 > 0).long() | (ids == ids[:, :1]), ids % 2), strict=True))
        assert decibels(tiny("bert")(**inputs).logits, trt_quant.load(file).simulate(**inputs).logits) > 90


def test_the_inputs_share_their_batch(encoder, tmp_path):
    with pytest.raises(trt_quant.TrtQuantError, match="'attention_mask': dimension 0 is 1"):
        trt_quant.load(encoder[0]).simulate(IDS, torch.ones_like(IDS[:1]), IDS % 2)
    assert run_json("package", encoder[0], "--for", "torchserve", "-o", tmp_path)["max_batch"] == 8


def test_verify_passes_for_the_source_and_fails_for_another_model(encoder, checkpoint, tmp_path):
    assert "Verification passed" in run("verify", encoder[0], checkpoint("bert")).out
    other = tiny("bert")
    other.bert.encoder.layer[0].output.dense.weight.data[0] += 0.1
    other.save_pretrained(tmp_path)
    result = run("verify", encoder[0], tmp_path, "--json")
    failed = [check["name"] for check in json.loads(result.out)["layers"] if not check["passed"]]
    assert (result.code, failed) == (1, ["bert.encoder.layer.0.output.dense"])
    assert "Pass the model that was compiled" in error_of("verify", encoder[0], checkpoint("vit"))


def test_verify_on_the_users_inputs(encoder, checkpoint, tmp_path):
    command = ("verify", encoder[0], checkpoint("bert"), "--inputs", tmp_path / "inputs.safetensors")
    assert "inputs.safetensors: it can't be read" in error_of(*command)
    save_file({"input_ids": IDS}, command[-1])
    assert "input_ids, attention_mask, token_type_ids" in error_of(*command)
    save_file({"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS % 2}, command[-1])
    assert run_json(*command)["passed"]


@pytest.mark.slow
def test_a_quantized_causal_model(tmp_path):
    file = tmp_path / "m.trtq"
    flags = (
        "--target",
        "sm89",
        "--target",
        "sm120",
        "--length",
        "1..8..16",
        "--batch",
        "1..2",
        "--simulator",
    )
    data = run_json("compile", GPTQ, "-o", file, *flags)
    assert data["report"]["targets"] == ["sm89", "sm120"]
    assert any(layer["mode"] == "weight_only" for layer in data["report"]["layers"])
    assert run_json("verify", file, GPTQ)["passed"]


def test_an_image_model_in_half_precision(checkpoint, tmp_path):
    file = tmp_path / "m.trtq"
    result = run(
        "compile", checkpoint("vit"), "-o", file, "--dtype", "fp16", "--batch", 2, "--simulator", *HERE
    )
    assert "Inputs: pixel_values float16 [2, 3, 16, 16]" in result.out, result
    assert run_json("verify", file, checkpoint("vit"))["passed"]


def test_described_inputs_and_settings(checkpoint, tmp_path):
    flags = (
        "--input",
        "pixel_values=1..4,3,16..32,24",
        "--set",
        "torch_executed_ops=torch.ops.aten.relu.default",
    )
    data = run_json("compile", checkpoint("resnet"), "-o", tmp_path / "m.trtq", *flags, *HERE)
    assert ranges(data["inputs"]) == {"pixel_values": ("float32", [1, 3, 16, 24], [4, 3, 32, 24])}
    assert {entry["operator"] for entry in data["report"]["fallbacks"]} == {"aten.relu.default"}
    assert "Compile it with --simulator" in error_of("verify", tmp_path / "m.trtq", checkpoint("resnet"))


def test_default_inputs_follow_the_config():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.RobertaConfig(**sizes, max_position_embeddings=34, type_vocab_size=1)
    shapes = {
        name: {key: spec.max_shape for key, spec in inputs_for(model, Shapes()).kwargs.items()}
        for name, model in {
            "roberta": transformers.RobertaModel(config),
            "gpt2": tiny("gpt2"),
            "resnet": tiny("resnet"),
        }.items()
    }
    assert shapes == {
        "roberta": {"input_ids": (8, 32), "attention_mask": (8, 32)},
        "gpt2": {"input_ids": (8, 512), "attention_mask": (8, 512)},
        "resnet": {"pixel_values": (8, 3, 224, 224)},
    }


@pytest.mark.parametrize(
    "text", ["x=1..4..8,3:float16", " x = [1..4..8, 3] : torch.half", "x=1..4..8x3:FP16"]
)
def test_ways_to_write_an_input(text):
    assert InputShape.parse(text) == InputShape("x", (Range(1, 4, 8), Range(3, 3, 3)), "float16")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch", "8..1"], "batch: '8..1' is no size or range"),
        (["--batch", "1,8"], "MIN..MAX"),
        (["--batch", "0"], "out of bounds"),
        (["--length", "9999999999"], "out of bounds"),
        (["--length", "33"], "positions for 32 tokens"),
        (["--image-size", "8"], "--image-size does not apply"),
        (["--input", "1,3"], "NAME=SHAPE"),
        (["--input", "ids=1,3"], "has no input 'ids'. Choose among input_ids"),
        (["--input", "input_ids=1,3:int4"], "Choose among float32"),
        (["--input", "input_ids=1,3", "--batch", "2"], "one of the two"),
        (["--input", "input_ids=1", "--input", "input_ids=2"], "described twice"),
        (["--dtype", "int8"], "Choose among float32, float16, bfloat16"),
        (["--target", "sm1"], "not a known target"),
        (["--set", "optimisation_level=1"], "Did you mean 'optimization_level'"),
        (["--set", "target=sm89"], "NAME=VALUE"),
        (["-o", "no/such/folder/m.trtq"], "there is no folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_the_old_file(checkpoint, tmp_path, flags, message):
    (file := tmp_path / "m.trtq").write_text("earlier")
    error = error_of("compile", checkpoint("bert"), "-o", file, *flags)
    assert message in error
    assert error.count("\n") == 1
    assert file.read_text() == "earlier"


def test_errors_as_json_and_wrong_usage(tmp_path):
    result = run("compile", tmp_path / "absent", "-o", tmp_path / "m.trtq", "--json")
    assert (result.code, json.loads(result.out)["error"]["where"]) == (1, str(tmp_path / "absent"))
    assert [run("compile", "x").code, run("translate").code, run("compile", "--help").code] == [2, 2, 0]


@pytest.mark.slow
def test_a_model_from_the_hub(tmp_path):
    name, file = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "m.trtq"
    assert run_json("compile", name, "-o", file, "--simulator", *HERE)["report"]["fallbacks"] == []
    assert run_json("verify", file, name)["passed"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["One.", "And a longer one."], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    assert decibels(expected, trt_quant.load(file).simulate(**inputs).last_hidden_state) > 90
