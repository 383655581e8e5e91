"""The recipe "auto", against the engines of FP16 and of the named recipes."""

import pytest
import torch
import transformers
from torch import nn

import trt_quant
from tests.helpers.support import Function, mlp
from tests.quantization.test_quantize import families
from trt_quant import TrtQuantWarning, evaluate, quantize
from trt_quant.data.batches import Batch
from trt_quant.quantization.schemes import FLOAT
from trt_quant.quantization.solver import QuantizedGroup
from trt_quant.quantization.timing import Timer
from trt_quant.quantization.weights import copy_model, find_weights

pytestmark = pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")


def bert(blocks):
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=384, intermediate_size=1536, num_hidden_layers=blocks
    )
    return transformers.BertModel(config, add_pooling_layer=False).eval(), torch.randint(100, (8, 96))


def resnet(blocks):
    config = transformers.ResNetConfig(depths=[blocks], hidden_sizes=[256])
    return transformers.ResNetModel(config).eval(), torch.randn(2, 3, 224, 224)


def report(model, x, target):
    return trt_quant.compile(model, [x], target=target, compare_fp16=True).report


@pytest.mark.slow
@pytest.mark.parametrize(("make", "target"), [(bert, "sm89"), (bert, "RTX 4090"), (resnet, "sm89")])
def test_auto_is_not_behind_fp16_or_a_named_recipe(make, target):
    model, x = make(2)
    chosen = quantize(model, "auto", [x], target=target)
    assert evaluate(chosen, model, [x]).sqnr_db >= 30
    own = report(chosen, x, target)
    rivals = [own.fp16_cost]
    for recipe in ("w8a8", "w8a8-fp8") if make is bert else ("w8a8-fp8",):
        named = quantize(model, recipe, [x], target=target)
        if evaluate(named, model, [x]).sqnr_db >= 30:
            rivals.append(report(named, x, target).cost)
    assert own.cost.estimated_ms <= 1.02 * min(cost.estimated_ms for cost in rivals)


@pytest.mark.slow_except("resnet")
@pytest.mark.parametrize("make", [bert, resnet])
def test_one_block_of_each_kind_gives_the_time_of_the_whole(make):
    model, x = make(6)
    model, x = model.half(), x.half() if x.is_floating_point() else x
    built = []

    def list_kernels(trial):
        built.append(trt_quant.compile(trial, [x], target="sm89").report)
        return built[-1].kernels

    timer = Timer(model, Batch((x,), {}), lambda _: copy_model(model, [])[0], list_kernels)
    timing = timer.time([QuantizedGroup((weight,), FLOAT) for weight in find_weights(model)])
    whole = trt_quant.compile(model, [x], target="sm89").report.cost
    assert built[0].cost.launches < whole.launches
    assert (timing.ms, timing.launches) == pytest.approx((whole.estimated_ms, whole.launches), rel=0.002)


def test_auto_gives_fp16_where_no_format_holds_the_budget():
    model, x = mlp(1024, 1024), torch.randn(1, 1024)
    with pytest.warns(TrtQuantWarning, match=r"no layer should be faster.*within 60\.0 dB"):
        small = quantize(model, "auto", [x], target="sm89", min_sqnr_db=60)
    assert (families(small), small[0].weight.dtype) == ({}, torch.float16)


def test_auto_still_chooses_for_a_model_that_cannot_be_exported():
    layer = nn.Linear(1024, 1024, bias=False)
    model = Function(lambda self, x: self.layer(x if x.sum() > 0 else -x), layer=layer)
    with pytest.warns(TrtQuantWarning, match="no trial engine could be built"):
        assert families(quantize(model, "auto", [torch.randn(1, 1024)], target="sm89")) == {"layer": "int8"}


@pytest.mark.slow
def test_fp8_gets_the_16_bit_remainder_that_int8_gets():
    config = transformers.ViTConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=2, num_attention_heads=6
    )
    model, x = transformers.ViTForImageClassification(config).eval(), torch.randn(2, 3, 224, 224)
    types = [quantize(model, recipe, [x], target="sm89").dtype for recipe in ("w8a8", "w8a8-fp8")]
    assert types == [torch.float16] * 2
