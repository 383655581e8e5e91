"""The networks that standard TensorRT would get: they keep NVIDIA's rules, and still compute the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.lowering import STANDARD_ARCHITECTURES, Converted, export_of
from tests.helpers.recipes import CASES, TORCHAO_VARIANTS, model_type, source_output
from tests.helpers.support import Function, decibels, mlp, modelopt_config, with_modelopt
from tests.helpers.transformers import token_ids, transformer
from trt_quant.errors import MissingFormatError
from trt_quant.formats import INT4, PER_ROW, PER_TENSOR, Format, PackedWeight, attach_weight
from trt_quant.targets.rules import Wiring

# NVIDIA documents no form for these formats, and none that is exact keeps their bytes.
NO_DOCUMENTED_FORM = {"weight_only", "int4_blocks", "eight_bit_blocks", "fp4_blocks"}


@pytest.mark.slow_except(
    "modelopt-INT8_DEFAULT",
    "modelopt-FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    "modelopt-W4A16_NVFP4",
    "torchao-int8-dynamic-asymmetric",
    "torchao-fp8-dynamic-row",
    "torchao-int4-weight-only",
    "torchao-mxfp4",
    "torchao-int8-weight-only-tensor",
    "torchao-int8-dynamic-smoothed",
    "torchao-intx8-asymmetric",
    "torchao-mxfp8-floor",
)
@pytest.mark.parametrize("case", [*CASES, *TORCHAO_VARIANTS], ids=str)
def test_every_recipe(case):
    x = torch.randn(3, 7, 256, dtype=model_type(case))
    layer = mlp(256, 128, dtype=x.dtype)
    model = case.quantize(layer, x)
    expected, exported = source_output(model, x), export_of(model, x)
    for architecture in STANDARD_ARCHITECTURES:
        try:
            converted = Converted(exported, architecture)
        except MissingFormatError:
            assert architecture < (100 if "mxfp4" in case.name.lower() else 89)
            continue
        assert set(converted.broken_rules) <= (set() if converted.modes == ["native"] else NO_DOCUMENTED_FORM)
        assert decibels(expected, converted.simulate(x)) >= decibels(expected, layer(x)) + 15


@pytest.mark.parametrize(
    ("columns", "block"), [(256, PER_ROW), (100, PER_ROW), (40, PER_TENSOR), (384, (1, 192)), (512, (1, 256))]
)
def test_long_int4_blocks_are_cut_into_documented_ones(columns, block):
    layer, x = nn.Linear(columns, 32).eval(), torch.randn(2, 5, columns)
    attach_weight(layer, PackedWeight.quantize(layer.weight, Format(INT4, block)))
    converted = Converted(export_of(layer, x), 80)
    assert (converted.broken_rules, converted.modes) == ([], ["weight_only"])
    torch.testing.assert_close(converted.simulate(x), layer(x))


@pytest.mark.parametrize(
    ("make", "shape", "mode"),
    [(nn.Linear, (2, 5, 32), "native"), (lambda *n: nn.Conv2d(*n, 3), (2, 32, 6, 6), "emulated")],
)
def test_modelopts_run_time_amax_never_becomes_a_scale(make, shape, mode):
    config, x = (
        modelopt_config({"num_bits": 8, "type": "dynamic"}, {"num_bits": 8, "axis": 0}),
        torch.randn(shape),
    )
    model = with_modelopt(make(32, 32).eval(), config, x)
    converted = Converted(export_of(model, x), 90)
    assert converted.modes == [mode]
    assert "constant_scale" not in converted.broken_rules
    assert decibels(model(x), converted.simulate(x)) > 70


@pytest.mark.parametrize("preset", ["INT8_DEFAULT", "FP8_DEFAULT"])
def test_convolutions(preset):
    x = torch.randn(2, 32, 8, 8).half()
    model = with_modelopt(
        nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1)).half().eval(), preset, x
    )
    converted = Converted(export_of(model, x), 90)
    assert (converted.broken_rules, converted.modes) == ([], ["native"] * 2)


def test_an_fp8_llama_keeps_its_attention_layer_apart_from_the_quantizer():
    ids = token_ids(2, 16)
    model = with_modelopt(transformer("qwen2"), "FP8_DEFAULT", ids)
    converted = Converted(export_of(model, ids), 90)
    wiring, attention = Wiring(*converted.networks), converted.layers("attention")
    assert attention
    assert converted.broken_rules == []
    assert {reader.kind for layer in attention for reader in wiring.readers(layer.outputs[0])} == {
        "elementwise"
    }
    assert decibels(model(ids).logits, converted.simulate(ids)) > 25


ATTENTION = {
    "a constant key": lambda self, x: F.scaled_dot_product_attention(
        x, self.key.expand(len(x), -1, -1, -1), x
    ),
    "upcast operands": lambda self, x: F.scaled_dot_product_attention(
        x.float(), x.float().transpose(2, 3), x.float() * 2
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_that_tensorrt_gets_wrong_is_written_as_matmuls(name):
    model, x = (
        Function(ATTENTION[name], key=torch.randn(1, 2, 16, 16).half()),
        torch.randn(3, 2, 16, 16).half(),
    )
    converted = Converted(export_of(model, x), 90)
    assert (converted.layers("attention"), len(converted.layers("matrix_multiply"))) == ([], 2)
    assert decibels(model(x), converted.simulate(x)) > 55


def test_two_attentions_do_not_share_a_bf16_query():
    model = Function(
        lambda _, x: F.scaled_dot_product_attention(x, x + 1, x) + F.scaled_dot_product_attention(x, x * 2, x)
    )
    assert len(Converted(export_of(model, torch.randn(1, 2, 16, 16).bfloat16()), 90).layers("attention")) == 1


@pytest.mark.parametrize("batch", [1, 3])
def test_multihead_attention_never_transposes_joined_batch_and_heads(batch):
    model = Function(
        lambda self, x, y: self.attend(x, y + 1, y)[0], attend=nn.MultiheadAttention(64, 4)
    ).half()
    x, y = torch.randn(5, batch, 64).half(), torch.randn(7, batch, 64).half()
    converted = Converted(export_of(model, x, y), 90)
    shapes = {tensor.shape for tensor in converted.networks[0].tensors.values()}
    assert (7, batch, 4, 16) in shapes
    assert (7, batch * 4, 16) not in shapes
    assert decibels(model(x, y), converted.simulate(x, y)) > 55


def test_no_empty_pad_negative_index_or_plugin_is_emitted():
    def forward(_, x):
        return F.pad(x, (0, 0)).sin()[:, -1].index_put((torch.tensor([0, 0]),), x[0, 0], accumulate=True)

    x = torch.randn(2, 5, 8)
    converted = Converted(
        export_of(Function(forward), x, dynamic_shapes=(({1: torch.export.Dim("n", max=9)},),)), 90
    )
    assert converted.broken_rules == []
    assert not [layer for layer in converted.layers("slice") if layer.attributes["mode"] == "fill"]
    assert not [layer for layer in converted.networks[0].layers if "plugin" in layer.kind]
    torch.testing.assert_close(converted.simulate(x), forward(None, x))
