import copy

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trt_quant
from tests.helpers.packing import with_packed_weights
from tests.helpers.pt2e import Block, quantized
from tests.helpers.support import build, decibels, mlp, with_modelopt
from trt_quant import TrtQuantError


def with_torchao(model, x):
    quantize_(model := copy.deepcopy(model), Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(
    "quantize",
    [quantized, with_torchao, lambda model, x: with_modelopt(model, "INT8_DEFAULT", x)],
    ids=["pt2e", "torchao", "modelopt"],
)
def test_the_harmful_layer_comes_first_and_later_ones_are_not_blamed(quantize):
    model, x = mlp(64, 64, 64, 64), torch.randn(32, 64)
    # Huge weights for an input that is always zero, which only stretch the scales.
    model[0].bias.data[0], model[2].weight.data[:, 0] = -100, 20
    result = quantize(model, x)
    verification = trt_quant.verify(result, build(result, x), (x,), float_model=model)
    assert verification.passed
    first, *others = verification.ranking
    assert (first.name, first.sqnr_db < 15) == ("2", True)
    assert {error.name for error in others if error.sqnr_db > 35} == {"0", "4"}
    assert "Most changed by quantization" in str(verification)
    assert verification.to_dict()["ranking"][0]["name"] == "2"


def test_each_figure_is_the_layers_own_error():
    model, x = mlp(64, 64, 64), torch.randn(32, 64)
    result = with_modelopt(model, "FP8_DEFAULT", x)
    ranking = trt_quant.verify(result, build(result, x), (x,), float_model=model).ranking
    expected = {str(n): decibels(model[n](model[:n](x)), result[n](model[:n](x))) for n in (0, 2)}
    assert {error.name: error.sqnr_db for error in ranking} == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("folds", [True, False])
def test_batch_norms_folded_or_not(folds):
    model, x = Block(32, 48).eval(), torch.randn(2, 32, 8, 8)
    for norm in (model.bn1, model.bn2, model.skip[1]):
        norm.weight.data.normal_()
    result = quantized(model, x, format="fp8") if folds else with_modelopt(model, "FP8_DEFAULT", x)
    ranking = trt_quant.verify(result, build(result, x), (x,), float_model=model).ranking
    assert {error.name for error in ranking if 25 < error.sqnr_db < 35} == {"conv1", "conv2", "skip.0"}


def test_an_fp32_float_model_for_a_16_bit_engine():
    model, x = mlp(64, 64), torch.randn(32, 64).half()
    result = with_packed_weights(model, "int8").half()
    (error,) = trt_quant.verify(result, build(result, x), (x,), float_model=model).ranking
    assert error.sqnr_db == pytest.approx(decibels(model(x.float()), result(x)), abs=0.3)


def test_the_wrong_float_model():
    x, result = torch.randn(4, 64), with_packed_weights(mlp(64, 64), "int8")
    compiled = build(result, x)
    assert trt_quant.verify(result, compiled, (x,)).ranking == []
    wrong = {
        "it is quantized": result,
        "another shape": mlp(64, 32),
        "fails on": mlp(32, 32),
        "none of": nn.Tanh(),
    }
    for message, model in wrong.items():
        with pytest.raises(TrtQuantError, match=f"float_model: .*{message}"):
            trt_quant.verify(result, compiled, (x,), float_model=model)
