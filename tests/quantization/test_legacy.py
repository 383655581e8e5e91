"""The rounders that earlier releases' files and TorchServe archives need."""

import copy

import pytest
import torch
from torchao import quantization as ao

from tests.helpers.language_models import IDS, causal
from tests.helpers.support import assert_simulates, build, decibels, mlp
from trt_quant import TrtQuantError
from trt_quant.quantization.legacy import quantize_linear_layers, quantize_uniformly
from trt_quant.serving.torchserve import RECIPES

TORCHAO = {
    "int8-weight-only": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "fp8-weight-only": ao.Float8WeightOnlyConfig(set_inductor_config=False),
    "int4-weight-only": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_servers_recipe_rounds_as_torchao_does(recipe):
    model, x = mlp(64, 32), torch.randn(2, 5, 64)
    name, per_token_inputs = RECIPES[recipe]
    ours = quantize_linear_layers(model, name, per_token_inputs=per_token_inputs)
    ao.quantize_(theirs := copy.deepcopy(model), TORCHAO[recipe])
    expected = theirs[0].weight.dequantize()
    torch.testing.assert_close(ours[0].weight, expected, rtol=0, atol=1e-7)
    rounded = ours[0].input_quantizer(x) if per_token_inputs else x
    assert decibels(theirs(x), torch.nn.functional.linear(rounded, expected, model[0].bias)) > 100


def test_a_tied_table_and_a_layer_with_a_short_block_stay_float():
    model = causal(intermediate_size=80)
    quantized = quantize_linear_layers(model, "int4/32")
    assert torch.equal(quantized.model.embed_tokens(IDS), model.model.embed_tokens(IDS))
    assert quantized.lm_head.weight_packed.format.block == (1, 32)
    assert torch.equal(*(one.model.layers[0].mlp.down_proj.weight for one in (model, quantized)))
    with pytest.raises(TrtQuantError, match="Sequential: int4/32 fits none"):
        quantize_linear_layers(mlp(50, 8), "int4/32")


def test_a_servers_recipe_keeps_a_row_of_zeros():
    model = mlp(64, 32)
    model[0].weight.data[3] = 0
    weight = quantize_linear_layers(model, "int8")[0].weight
    assert not weight[3].any()
    assert decibels(model[0].weight, weight) > 40


@pytest.mark.parametrize(("inputs", "block"), [(256, 128), (576, 64), (96, 32), (100, 32)])
def test_uniform_int4_prefers_a_block_that_divides(inputs, block):
    quantized, x = quantize_uniformly(mlp(inputs, 32), "int4"), torch.randn(4, inputs)
    assert quantized[0].weight_packed.format.block == (1, block)
    assert_simulates(quantized, build(quantized, x), x)
