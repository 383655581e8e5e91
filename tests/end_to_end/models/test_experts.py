"""Mixtures of experts, against transformers' own forward pass."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trt_quant
from tests.helpers.checkpoints import IDS
from tests.helpers.experts import FAMILIES, mixture
from tests.helpers.support import (
    Function,
    assert_verified,
    build,
    build_for_this_gpu,
    decibels,
    with_modelopt,
)
from trt_quant.api.compiled import artifact_of

WIDTH, INNER = 128, 512
EXPERT_VALUES = 3 * WIDTH * INNER


def block(count=8, recipe="int4"):
    model = mixture("mixtral", hidden_size=WIDTH, intermediate_size=INNER, num_local_experts=count)
    return trt_quant.quantize(model.half(), recipe).model.layers[0].mlp


def states(most):
    shapes = {"min_shape": (1, 1, WIDTH), "opt_shape": (1, 1, WIDTH), "max_shape": (2, most, WIDTH)}
    return trt_quant.Input(**shapes, dtype=torch.half)


def expert_rows(compiled):
    return [
        (row.mode, row.weight_format.split()[0]) for row in compiled.report.layers if row.kind == "experts"
    ]


@pytest.fixture(scope="module")
def experts():
    module = mixture("gpt_oss").model.layers[0].mlp.experts
    inputs = (
        trt_quant.Input(min_shape=(1, width), max_shape=(40, width), dtype=dtype)
        for width, dtype in ((64, torch.float32), (2, torch.int64), (2, torch.float32))
    )
    return module, build(module, *inputs, require_full_compilation=True)


@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from([0, 0, 0, 7])), min_size=1, max_size=40))
def test_no_token_is_dropped_however_unevenly_they_are_routed(experts, choices):
    module, compiled = experts
    inputs = torch.randn(len(choices), 64), torch.tensor(choices), torch.rand(len(choices), 2)
    torch.testing.assert_close(compiled.simulate(*inputs), module(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_step_reads_the_chosen_experts_and_a_prompt_holds_each_about_once():
    model = block(count=32)
    compiled = build(model, states(most=512))
    assert expert_rows(compiled) == [("weight_only", "int4")] * 2
    assert compiled.report.plan_bytes < 32 * EXPERT_VALUES + 2**20
    # Two experts are read packed, and then written and read in FP16.
    assert compiled.report.cost.bytes_moved < 2 * EXPERT_VALUES * 6
    # A copy of two experts for each of 1,024 tokens would be 800 MB.
    assert (
        compiled.report.cost.scratch_bytes
        < 2 * 32 * EXPERT_VALUES * 2 + 3 * 2048 * (3 * INNER + 2 * WIDTH) * 2
    )
    assert artifact_of(compiled).main.signature.rows_mix_at is None
    x = torch.randn(2, 37, WIDTH).half()
    assert decibels(model(x), compiled.simulate(x)) > 55


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recipe"), list(zip(FAMILIES, ["int4", "nvfp4", "int8", "fp8"], strict=True))
)
def test_generates_as_transformers_does(family, recipe):
    model = trt_quant.quantize(mixture(family), recipe)
    compiled = trt_quant.compile_language_model(model, max_batch=2, max_length=24, target="sm120")
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    assert set(expert_rows(compiled)) == {("weight_only", recipe)}
    options = {
        "attention_mask": torch.ones_like(IDS),
        "max_new_tokens": 4,
        "do_sample": False,
        "pad_token_id": 0,
    }
    assert torch.equal(compiled.generate(IDS, simulate=True, **options), model.generate(IDS, **options))
    assert_verified(model, compiled, IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "preset"),
    [("mixtral", "FP8_DEFAULT"), ("mixtral", "NVFP4_DEFAULT"), ("gpt_oss", "INT8_WEIGHT_ONLY")],
)
def test_experts_that_modelopt_quantized(family, preset):
    whole = mixture(family)
    x = torch.randn(2, 12, 64)
    model = with_modelopt(Function(lambda m, x: m.mlp(x)[0], mlp=whole.model.layers[0].mlp), preset, x)
    compiled = build(model, x, require_full_compilation=True)
    assert {format for _, format in expert_rows(compiled)} == {preset.partition("_")[0].lower()}
    assert_verified(model, compiled, x)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_quantized_experts_are_saved_and_loaded(tmp_path, family):
    model = trt_quant.quantize(mixture(family), "int4")
    assert not [name for name, weight in model.named_parameters() if weight.dim() == 3]
    model.save_pretrained(tmp_path)
    assert torch.equal(trt_quant.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("recipe", ["int4", "int8"])
def test_on_the_gpu(recipe, tokens):
    model, x = block(recipe=recipe), torch.randn(2, tokens, WIDTH).half()
    # A token whose scores nearly tie may go to another expert.
    errors = (build_for_this_gpu(model, states(most=64))(x).cpu() - model(x)).norm(dim=-1) / model(x).norm(
        dim=-1
    )
    assert errors.float().quantile(0.9) < 0.01
