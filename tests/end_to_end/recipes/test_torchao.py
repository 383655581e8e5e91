import copy

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.utils import unwrap_tensor_subclass

import trt_quant
from tests.helpers.support import (
    Function,
    assert_simulates,
    assert_verified,
    build,
    mlp,
    modes,
    with_modelopt,
)
from tests.helpers.torchao_recipes import RECIPES

INT8 = ao.Int8WeightOnlyConfig(set_inductor_config=False)
INT4 = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32))
INT4_ASYMMETRIC = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
TABLES = {
    "int8": (ao.IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=ao.PerAxis(0)), 1),
    "int4": (INT4, 0.5625),
    "int4-asymmetric": (INT4_ASYMMETRIC, 0.75),
    "fp8": (ao.Float8WeightOnlyConfig(set_inductor_config=False), 1.04),
}


def language_model(rows, width, tied):
    model = Function(
        lambda m, ids: m.head(m.table(ids).tanh()),
        table=nn.Embedding(rows, width),
        head=nn.Linear(width, rows),
    )
    if tied:
        model.head.weight = model.table.weight
    return model


def everything(module, name):
    return isinstance(module, nn.Linear | nn.Embedding)


@pytest.mark.parametrize("format", TABLES)
def test_embeddings(format):
    model, ids = language_model(100, 96, tied=False), torch.randint(100, (3, 5))
    ao.quantize_(model, TABLES[format][0], everything)
    compiled = build(model, ids)
    assert [(table.name, table.mode) for table in compiled.report.embeddings] == [("table", "weight_only")]
    assert_simulates(model, compiled, ids)


@pytest.mark.slow_except("int8-8192", "int4-8191", "fp8-8192", "float-8191")
@pytest.mark.parametrize("rows", [8192, 8191])
@pytest.mark.parametrize("format", [*TABLES, "float"])
def test_tied_weights_are_stored_once(format, rows):
    model, ids = language_model(rows, 512, tied=True).half(), torch.randint(rows, (2, 5))
    config, bytes_a_weight = TABLES.get(format, (None, 2))
    if config:
        ao.quantize_(model, config, everything)
    compiled = build(model, ids)
    assert compiled.report.plan_bytes < (bytes_a_weight + 0.2) * rows * 512
    assert_verified(model, compiled, ids)


@pytest.mark.slow_except("INT8_DEFAULT")
@pytest.mark.parametrize("preset", ["INT8_DEFAULT", "INT4_BLOCKWISE_WEIGHT_ONLY", "W4A16_NVFP4"])
def test_a_weight_shared_by_two_layers_is_stored_once(preset):
    layers, x = mlp(2048, 2048, 2048).half(), torch.randn(4, 2048).half()
    apart = build(with_modelopt(layers, preset, x), x).report
    layers[2].weight = layers[0].weight
    shared = build(with_modelopt(layers, preset, x), x).report
    assert apart.plan_bytes - shared.plan_bytes > 0.45 * 2048 * 2048


def test_a_config_for_each_module():
    model, x = mlp(64, 64, 64, 64), torch.randn(4, 64)
    ao.quantize_(model, ao.FqnToConfig({"0": INT8, "2": INT4}), filter_fn=None)
    compiled = build(model, x)
    formats = [layer.weight_format for layer in compiled.report.layers]
    assert formats == ["int8 per channel", "int4 blocks of 32", "float32"]
    assert_simulates(model, compiled, x)


def test_tensors_that_were_unwrapped_for_export():
    model, x = unwrap_tensor_subclass(RECIPES["int8-weight-only"](mlp(64, 64))), torch.randn(4, 64)
    compiled = build(model, x)
    assert modes(compiled) == ["weight_only"]
    assert_simulates(model, compiled, x)


def test_mixed_sources():
    x = torch.randn(4, 64)
    model = nn.Sequential(with_modelopt(mlp(64, 64), "FP8_DEFAULT", x), RECIPES["intx4"](mlp(64, 64))).eval()
    compiled = build(model, x)
    assert trt_quant.detect(model) == compiled.report.sources == ["modelopt", "torchao"]
    assert modes(compiled) == ["native", "weight_only"]
    assert_verified(model, compiled, x)


@pytest.mark.slow_except("before")
@pytest.mark.parametrize("how", ["before", "after", "in place", "one child"])
def test_torch_compile_is_unwrapped(how):
    float_model, x = mlp(64, 64, 64), torch.randn(4, 64)
    plain = RECIPES["int8-dynamic"](copy.deepcopy(float_model))
    model = RECIPES["int8-dynamic"](torch.compile(float_model) if how == "before" else float_model)
    if how == "after":
        model = torch.compile(model)
    elif how == "in place":
        model.compile()
    elif how == "one child":
        model[0] = torch.compile(model[0])
    compiled = build(model, x)
    assert [layer.name for layer in compiled.report.layers] == ["0", "2"]
    assert torch.equal(compiled.simulate(x), build(plain, x).simulate(x))
    assert len(assert_verified(model, compiled, x).layers) == 2


@pytest.mark.parametrize("recipe", ["int8-weight-only", "int8-dynamic", "intx4", "fp8-weight-only"])
def test_an_exported_program(recipe):
    model, x = RECIPES[recipe](mlp(64, 64)), torch.randn(4, 64)
    program = torch.export.export(model, (x,))
    assert "torchao" in trt_quant.detect(program)
    with pytest.raises(trt_quant.TrtQuantError, match=r"0\.weight: .*pass the module"):
        build(program, x)
