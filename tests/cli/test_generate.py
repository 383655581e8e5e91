import pytest
import torch
from safetensors.torch import save_file

import trt_quant
from tests.cli.test_compile import GPTQ, HERE
from tests.helpers.checkpoints import PIXELS
from tests.helpers.cli import error_of, run, run_json
from tests.helpers.language_models import IDS, causal, eager_text, tokenizer
from tests.helpers.support import decibels
from trt_quant.api.compiled import artifact_of
from trt_quant.common.text import printable
from trt_quant.quantization.state import quantize_as


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    causal(num_hidden_layers=1).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def compiling(source, tmp_path_factory):
    file = tmp_path_factory.mktemp("engine") / "m.trtq"
    result = run("compile", source, "--quantize", "int4", "--simulator", "-o", file, *HERE)
    assert (result.code, result.err) == (0, "")
    return file, result.out


@pytest.fixture(scope="module")
def file(compiling):
    return compiling[0]


@pytest.fixture(scope="module")
def model(source, file):
    return quantize_as(artifact_of(trt_quant.load(file)), trt_quant.from_pretrained(source))


def test_the_summary_gives_the_cache_in_one_line(compiling, model):
    config, lines = model.config, compiling[1].splitlines()
    tokens = config.max_position_embeddings
    size = 2 * 8 * config.num_key_value_heads * tokens * config.head_dim * model.dtype.itemsize
    assert f"KV cache: {size / 1000:.1f} kB for 8 sequences of {tokens} tokens" in lines
    assert not any("cache_keys" in line for line in lines)


def test_it_prints_the_prompt_and_its_continuation(file, model):
    result = run("generate", file, "--prompt", "[b]Bees", "--max-new-tokens", 5, "--simulate")
    expected = printable(f"[b]Bees{eager_text(model, '[b]Bees', 5)}\n".expandtabs(4), "\n")
    assert result == (0, expected, "", ["load", "generate"])


def test_several_prompts_as_json_and_in_the_chat_template(file, model):
    flags = ("--prompt", "Bees", "--prompt", "The ferry", "--max-new-tokens", 3, "--chat", "--simulate")
    data = run_json("generate", file, *flags)
    assert data["runtime"] == "simulator"
    assert [(done["prompt"], done["text"], len(done["token_ids"])) for done in data["completions"]] == [
        (prompt, eager_text(model, f"Q:{prompt} A:", 3), 3) for prompt in ("Bees", "The ferry")
    ]


def test_token_ids_and_seeded_samples(file, model):
    command = ("generate", file, "--token-ids", "[5, 17]", "--max-new-tokens", 4, "--simulate")
    greedy = model.generate(torch.tensor([[5, 17]]), max_new_tokens=4)[0].tolist()
    assert run(*command).out == ",".join(map(str, greedy)) + "\n"
    first, again, other = (run(*command, "--temperature", 2, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_the_file_simulates_verifies_and_packages(file, source, model, tmp_path):
    assert decibels(model(IDS).logits, trt_quant.load(file).simulate(IDS).logits) > 90
    checks = run_json("verify", file, source)["layers"]
    assert len(checks) == len(trt_quant.load(file).report.layers)
    save_file({"input_ids": IDS}, tmp_path / "inputs.safetensors")
    assert run_json("verify", file, source, "--inputs", tmp_path / "inputs.safetensors")["passed"]
    causal(num_hidden_layers=1, initializer_range=0.1).save_pretrained(tmp_path / "other")
    assert "Verification failed" in run("verify", file, tmp_path / "other").out
    assert run_json("package", file, "--for", "torchserve", "-o", tmp_path)["max_batch"] == 8


@pytest.mark.slow
def test_auto_without_a_cache(source, tmp_path):
    file = tmp_path / "m.trtq"
    flags = ("--quantize", "auto", "--min-sqnr-db", 20, "--no-cache", "--simulator", *HERE)
    data = run_json("compile", source, "-o", file, *flags)
    assert [entry["name"] for entry in data["inputs"]] == ["input_ids", "attention_mask"]
    assert "weight_only" in {layer["mode"] for layer in data["report"]["layers"]}
    assert run_json("verify", file, source)["passed"]
    assert "--no-cache" in error_of("generate", file, "--prompt", "Bees", "--simulate")


@pytest.mark.slow
def test_an_image_model_is_quantized_on_the_users_inputs(checkpoint, tmp_path):
    file, inputs = tmp_path / "m.trtq", tmp_path / "inputs.safetensors"
    save_file({"pixel_values": PIXELS}, inputs)
    flags = ("--quantize", "auto", "--calibration", inputs, "--simulator", *HERE)
    result = run("compile", checkpoint("vit"), "-o", file, "--compare-fp16", *flags)
    assert (result.code, "random inputs" in result.err) == (0, False)
    report = run_json("inspect", file)["report"]
    assert report["cost"]["estimated_ms"] < report["fp16_cost"]["estimated_ms"]
    assert {layer["mode"] for layer in report["layers"]} & {"native", "weight_only"}
    assert run_json("verify", file, checkpoint("vit"))["passed"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "word " * 40], "the compiled length is 32"),
        (["--prompt", "Bees", "--max-new-tokens", 32], "exceed the compiled length"),
        ([], "Give --prompt"),
        (["--token-ids", "5;6"], "Write them as 5,17,3"),
        (["--prompt", "Bees", "--repetition-penalty", -1], "refuses the generation options"),
    ],
)
def test_a_mistake_gets_one_line(file, flags, message):
    error = error_of("generate", file, "--simulate", *flags)
    assert (message in error, error.count("\n")) == (True, 1), error


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_points_to_the_flag(file):
    assert "--simulate" in error_of("generate", file, "--prompt", "Bees")


def test_what_can_not_be_quantized(tmp_path):
    output = ("-o", tmp_path / "m.trtq")
    assert "quantized already" in error_of("compile", GPTQ, "--quantize", "int8", *output)
    assert "checkpoints only" in error_of("compile", "m.pt2", "--quantize", "int8", *output)
    assert "Choose among int8, fp8" in error_of("compile", GPTQ, "--quantize", "int2", *output)
