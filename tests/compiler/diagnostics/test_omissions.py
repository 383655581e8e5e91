"""What is not quantized, or not in the engine, shows in the report and in a warning."""

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trt_quant
from tests.helpers.pt2e import quantized
from tests.helpers.support import Function, build, mlp, with_modelopt
from trt_quant import TrtQuantWarning
from trt_quant.report import Report

X = torch.randn(2, 3, 128)


def left_out(compiled):
    return [(omission.name, omission.kind) for omission in compiled.report.left_out]


def test_a_large_weight_that_a_library_skipped():
    model = Function(
        lambda m, x: m.layer(x) @ m.stack, layer=nn.Linear(128, 128), stack=torch.randn(2, 128, 128)
    )
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    with pytest.warns(
        TrtQuantWarning, match=r"8\d% of the engine's weights, by bytes, stay in float: stack\."
    ):
        compiled = build(model, X)
    assert left_out(compiled) == [("stack", "float_weight")]
    assert "Large weights that are not quantized: stack" in repr(compiled.report)
    assert "stay in float32" in repr(compiled.report.details())
    assert Report.from_dict(compiled.report.to_dict()).left_out == compiled.report.left_out


def test_a_tower_that_the_inputs_never_reach_and_a_layer_in_pytorch():
    model = Function(lambda m, x: m.text(x), text=mlp(128, 128, 128), vision=mlp(128, 128, 128))
    with pytest.warns(TrtQuantWarning) as caught:
        compiled = build(model, X, torch_executed_modules=["text.2"], min_block_size=1)
    assert left_out(compiled) == [("vision", "unused_weights"), ("text.2", "torch_multiply_adds")]
    assert [omission.share for omission in compiled.report.left_out] == [0.5, 0.5]
    assert len([warning for warning in caught if "Left out" in str(warning.message)]) == 2


@pytest.mark.filterwarnings("error:.*Left out")
def test_weights_that_are_rounded_in_the_graph_or_tied_are_not_left_out():
    model = mlp(128, 128, 128)
    model[2].weight = model[0].weight
    assert left_out(build(with_modelopt(model, "INT8_WEIGHT_ONLY", X), X)) == []


@pytest.mark.filterwarnings("error:.*Left out")
def test_the_float_weights_that_pt2e_leaves_behind_are_not_left_out():
    assert left_out(build(quantized(mlp(128, 128, 128), X), X)) == []


def test_an_unused_tower_beside_one_from_pt2e():
    model = Function(lambda m, x: m.text(x), vision=mlp(128, 128, 128))
    model.text = quantized(mlp(128, 128, 128), X)
    with pytest.warns(TrtQuantWarning, match=r"never reach 50% of the weights, so the engine lacks vision\."):
        build(model, X)


@pytest.mark.slow
def test_llavas_vision_tower():
    import transformers

    from benchmarks.sweep.configs import small_config

    model = transformers.LlavaForConditionalGeneration(small_config("llava")).eval()
    with pytest.warns(TrtQuantWarning, match=r"the engine lacks model\.vision_tower"):
        trt_quant.compile_language_model(model, "int8", max_length=8, target="sm89")
