"""A decoding step reads each weight once and writes none, and prefill is what it is with one form."""

import functools
import warnings

import pytest
import torch
import transformers

import trt_quant
from benchmarks.decoding import weights as benchmark
from benchmarks.sweep.configs import small_config
from tests.helpers.lowering import Converted
from tests.helpers.packing import with_packed_weights
from tests.helpers.support import with_modelopt
from trt_quant import TrtQuantWarning
from trt_quant.api.compiled import artifact_of
from trt_quant.compiler import pipeline
from trt_quant.upstream import IS_RTX, building, kernel_list

pytestmark = pytest.mark.skipif(not IS_RTX, reason="only TensorRT-RTX gets the second form")

LENGTH, TOKENS = 32, torch.tensor([[5, 9, 3], [7, 4, 8]])
_HEADS = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
_ODD = {"hidden_size": 332, "vocab_size": 1001, "intermediate_size": 1003}
_TWO_OF_FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 1024}
BLOCKS = {
    "dense": {"model_type": "llama", **_HEADS, "intermediate_size": 2048},
    "odd": {"model_type": "llama", **_HEADS, **_ODD},
    "tied": {"model_type": "llama", **_HEADS, **_ODD, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "vocab_size": 50257},
    "mixtral": {"model_type": "mixtral", **_HEADS, **_TWO_OF_FOUR},
    "qwen3": {"model_type": "qwen3_moe", **_HEADS, **_TWO_OF_FOUR, "moe_intermediate_size": 1024},
    "odd_experts": {
        "model_type": "mixtral",
        **_HEADS,
        **_TWO_OF_FOUR,
        **_ODD,
        "experts_implementation": "eager",
    },
    "gpt_oss": {"model_type": "gpt_oss", **_HEADS, **_TWO_OF_FOUR, "layer_types": ["full_attention"]},
}


@functools.cache
def quantized(block, recipe, dtype=torch.float16):
    with warnings.catch_warnings(action="ignore"):
        return benchmark.quantized(BLOCKS[block], recipe, dtype)


def compile_step(model, batch, **settings):
    return trt_quant.compile_language_model(
        model, max_batch=batch, max_length=LENGTH, target="sm120", **settings
    )


def quietly(model, batch, **settings):
    with warnings.catch_warnings(action="ignore"):
        return compile_step(model, batch, **settings)


@functools.cache
def with_its_log(block, recipe, batch, gemv):
    logs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            building, "read_log", lambda *given: logs.append(given[0]) or kernel_list.read_log(*given)
        )
        return quietly(quantized(block, recipe), batch, gemv=gemv), logs[0]


def compiled(block, recipe, batch):
    return with_its_log(block, recipe, batch, True)[0]


def cases(blocks, recipes=benchmark.RECIPES, batches=(1, 8)):
    return [(block, recipe, batch) for block in blocks for recipe in recipes for batch in batches]


@pytest.mark.slow_except("dense-nvfp4-8", "mixtral-int4-8")
@pytest.mark.parametrize(
    ("block", "recipe", "batch"), cases(["dense", "mixtral", "qwen3"]) + cases(["gpt_oss"], ["mxfp4"])
)
def test_a_step_reads_each_weight_once(block, recipe, batch):
    report = compiled(block, recipe, batch).report
    assert 1 <= report.cost.bytes_moved / benchmark.needed_bytes(quantized(block, recipe), LENGTH) <= 1.15
    assert not benchmark.weight_writers(report)
    assert {layer.mode for layer in report.layers} == {"weight_only", "float"}
    # gpt-oss misses the aim of 16: its attention has sinks, so it is not fused.
    assert benchmark.launches_of_the_block(report) <= (18 if block == "gpt_oss" else 16)


@pytest.mark.slow_except("tied-int8-1")
@pytest.mark.parametrize(
    ("block", "recipe", "batch"), cases(["odd", "tied", "gpt2", "odd_experts"], batches=(1, 3))
)
def test_no_weight_is_written_at_any_width(block, recipe, batch):
    model = quantized(block, recipe, torch.bfloat16 if batch == 3 else torch.float16)
    step = quietly(model, batch)
    assert not benchmark.weight_writers(step.report)
    assert trt_quant.verify(model, step, TOKENS[:1]).passed


def encoder_decoder(recipe):
    config = small_config("t5", d_model=256, vocab_size=1001, decoder_start_token_id=0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float16).eval()
    return trt_quant.quantize(model, recipe)


def in_float(block):
    config = transformers.AutoConfig.for_model(**BLOCKS[block] | {"num_hidden_layers": 1, "vocab_size": 1024})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


OTHERS = {
    "lora-int8": lambda: (quantized("dense", "int8"), {"lora_rank": 8}),
    "lora-nvfp4": lambda: (quantized("dense", "nvfp4"), {"lora_rank": 8}),
    "int8-without-gemv": lambda: (quantized("dense", "int8"), {"gemv": False}),
    "t5-int8": lambda: (encoder_decoder("int8"), {}),
    "t5-fp8": lambda: (encoder_decoder("fp8"), {}),
    "int4-head": lambda: (with_packed_weights(in_float("dense"), "int4"), {}),
    "int4-head-after-experts": lambda: (with_packed_weights(in_float("mixtral"), "int4"), {}),
    "int4-after-eager-attention": lambda: (quantized("gpt_oss", "int4"), {}),
    "mxfp8": lambda: (with_modelopt(in_float("dense"), "MXFP8_DEFAULT", TOKENS), {}),
    "w4a8": lambda: (with_modelopt(in_float("dense"), "W4A8_AWQ_BETA", TOKENS), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", OTHERS)
def test_no_weight_is_written_in_other_steps(name, batch):
    model, settings = OTHERS[name]()
    writers = benchmark.weight_writers(quietly(model, batch, **settings).report)
    # The report has the encoder's kernels too, which make the cross-attentions' keys and values.
    assert all(
        kernel.layers[0].startswith("encoder") or kernel.layers[0].endswith("EncDecAttention.k")
        for kernel in writers
    )


def step_arguments(step, tokens, indices):
    (engine,) = step.engines
    rows, caches = len(tokens), [spec for spec in engine.inputs if spec.name.startswith("cache_keys")]
    return {
        "input_ids": tokens,
        "position_ids": torch.arange(tokens.shape[1]).repeat(rows, 1),
        "logit_indices": torch.tensor(indices),
        "cache_lengths": torch.zeros(rows, dtype=torch.int32),
        **{
            name: [torch.zeros(rows, *spec.max_shape[1:], dtype=spec.dtype) for spec in caches]
            for name in ("cache_keys", "cache_values")
        },
    }


@pytest.mark.parametrize(("block", "recipe"), [("dense", "nvfp4"), ("mixtral", "int4")])
def test_both_forms_give_the_models_logits(block, recipe):
    model, step = quantized(block, recipe), compiled(block, recipe, 8)
    (engine,) = step.engines
    for count, indices in ((1, [0]), (1, [0, 0, 0]), (2, [1]), (3, [2, 0])):
        arguments = step_arguments(step, TOKENS[:, :count], indices)
        inputs = artifact_of(step).main.signature.flatten((), arguments)
        actual = artifact_of(step).main.call((), arguments, simulate=True)["logits"]
        torch.testing.assert_close(actual, model(TOKENS[:, :count]).logits[:, indices], atol=5e-3, rtol=5e-3)
        # Prefill's profile starts at two tokens, so decoding's must take every other step.
        bound = engine.bind(inputs)
        assert all(spec.admits(bound[spec.name].shape) for spec in engine.decoding_inputs) == (count == 1)


@pytest.mark.slow_except("decoding")
@pytest.mark.parametrize("form", ["decoding", "prefill"])
def test_verify_checks_each_form(form, monkeypatch):
    model, step = quantized("dense", "nvfp4"), compiled("dense", "nvfp4", 8)
    layers = [one for one in step.engines[0].kept_network().layers if "down_proj" in one.name]
    own, wrong = ("sum", "avg") if form == "decoding" else ("min", "max")
    kind = "reduce" if form == "decoding" else "elementwise"
    layer = next(
        one
        for one in layers
        if (one.kind, one.attributes.get("op")) == (kind, own) and "form" not in one.name
    )
    monkeypatch.setitem(layer.attributes, "op", wrong)
    assert not trt_quant.verify(model, step, TOKENS).passed


def prefill_and_report(block, recipe, batch, gemv):
    """Return the kernels of profile 0, which the report leaves out."""
    step, log = with_its_log(block, recipe, batch, gemv)
    return kernel_list.read_log(log).kernels[: -len(step.report.kernels)], step.report


@pytest.mark.slow_except("dense-nvfp4-8")
@pytest.mark.parametrize(("block", "recipe", "batch"), cases(["dense", "gpt2", "mixtral"], ["fp8", "nvfp4"]))
def test_the_second_form_costs_prefill_and_the_plan_nothing(block, recipe, batch):
    (two, report), (one, plain) = (prefill_and_report(block, recipe, batch, on) for on in (True, False))
    assert len(two) <= len(one)
    assert sum(kernel.bytes_moved for kernel in two) <= 1.01 * sum(kernel.bytes_moved for kernel in one)
    assert report.cost.scratch_bytes <= 1.01 * plain.cost.scratch_bytes
    assert report.weight_bytes == pytest.approx(plain.weight_bytes, rel=0.01)
    assert report.plan_bytes < plain.plan_bytes + report.weight_bytes / 4


def test_a_product_and_a_sum_count_their_weight_for_each_row():
    report = compiled("mixtral", "int4", 8).report
    (kernel,) = (k for k in report.kernels if k.multiply_adds == 2 * 2048 * 512 and "experts" in k.layers[0])
    # Two chosen experts, in half a byte with a 16-bit scale for 64, and then the row and the FP32 sums.
    assert kernel.bytes_moved == pytest.approx(
        2 * 2048 * 512 * (0.5 + 2 / 64) + 512 * 2 + 2 * 2048 * 4, abs=64
    )
    assert kernel.kind == "matmul"
    rows = [layer for layer in report.layers if layer.kind == "experts"]
    assert all(row.precision == "fp32" and "prefill dequantizes" in row.reason for row in rows)


@pytest.mark.slow_except("dense-nvfp4-16-True-lower max_batch to 8")
@pytest.mark.parametrize(
    ("block", "recipe", "batch", "gemv", "remedy"),
    [
        ("dense", "nvfp4", 16, True, "lower max_batch to 8"),
        ("dense", "nvfp4", 2, False, "leave gemv on"),
        ("mixtral", "int4", 9, False, "leave gemv on and lower max_batch to 8"),
    ],
)
def test_a_lost_form_is_a_warning_with_what_the_user_has_not_done(block, recipe, batch, gemv, remedy):
    with pytest.warns(TrtQuantWarning, match=f"Decoding is slow.*To read the weight only once, {remedy}\\."):
        report = compile_step(quantized(block, recipe), batch, gemv=gemv).report
    assert benchmark.weight_writers(report)


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["topk.default", "index.Tensor"])
def test_a_second_form_is_not_cut_by_pytorch(operator):
    model = quantized("mixtral", "fp8")
    step = quietly(model, 2, torch_executed_ops=[f"torch.ops.aten.{operator}"])
    assert step.report.engine_count > 1
    assert trt_quant.verify(model, step, TOKENS).passed


@pytest.mark.slow
@pytest.mark.parametrize("recipe", benchmark.RECIPES)
def test_standard_tensorrt_keeps_one_form_within_nvidias_rules(recipe, monkeypatch):
    steps, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *given, **how: steps.append(given) or lower(*given, **how))
    quietly(quantized("odd", recipe), 1, reuse_cached_engines=False)
    exported, options = steps[0]
    converted = Converted(exported, 120, token_inputs=options.token_inputs)
    # Each recipe keeps the head in 8 bits, and NVIDIA documents weight-only matmuls for 4 bits alone.
    assert converted.broken_rules == ["weight_only"]
    assert not any(
        network.summed_product(layer) for network in converted.networks for layer in network.layers
    )
