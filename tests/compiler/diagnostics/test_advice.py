import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.packing import with_packed_weights
from tests.helpers.pt2e import Block, quantized
from tests.helpers.support import Function, build, decibels, mlp, modelopt_config, with_modelopt, with_pt2e
from trt_quant.formats import INT8, Format, InputQuantizer
from trt_quant.report import Report
from trt_quant.targets.quirks import Quirk
from trt_quant.upstream.toolchain import choose_toolchain


def advice(compiled, kind):
    return {entry.name: pytest.approx(entry.share) for entry in compiled.report.advice if entry.kind == kind}


def rounding():
    return InputQuantizer(Format(INT8), scale=torch.tensor(0.05))


def test_a_well_placed_model_gets_none():
    model, x = nn.Sequential(Block(32, 32), Block(32, 32)).half(), torch.randn(2, 32, 8, 8).half()
    report = build(quantized(model, x, format="fp8"), x).report
    assert report.advice == []
    assert "cost speed" not in str(report)
    assert build(mlp(32, 32), torch.randn(2, 32)).report.advice == []


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT", "INT8_DEFAULT"])
def test_a_float_skip_input(recipe):
    model, x = nn.Sequential(Block(32, 32), Block(32, 32)).eval(), torch.randn(2, 32, 8, 8)
    compiled = build(with_modelopt(model, recipe, x), x)
    assert advice(compiled, "float_skip") == {"0": 0.25, "1": 0.25}
    assert not advice(compiled, "unfused_qdq")
    assert " ms  0, 1\n           The skip input" in str(compiled.report)


def test_one_operand():
    x = torch.randn(4, 64)
    model = with_modelopt(mlp(64, 64, 64, 128), "INT8_DEFAULT", x)
    model[0].weight_quantizer.disable()
    model[4].input_quantizer.disable()
    compiled = build(model, x)
    assert advice(compiled, "one_operand") == {"0": 0.25, "4": 0.5}
    assert not advice(compiled, "unfused_qdq")
    times = [entry.estimated_ms for entry in compiled.report.advice]
    assert times == sorted(times, reverse=True)
    assert times[-1] > 0


@pytest.mark.parametrize(("rows", "expected"), [(1, {}), (1024, {"0": 1})])
def test_weight_only_is_advised_against_only_for_many_rows(rows, expected):
    compiled = build(with_packed_weights(mlp(128, 64), "int4"), torch.randn(rows, 128))
    assert advice(compiled, "one_operand") == expected


def test_pairs_that_fuse_with_nothing():
    x = torch.randn(4, 64)
    model = with_modelopt(mlp(64, 64, 192), "INT8_DEFAULT", x)
    assert not advice(build(model, x), "unfused_qdq")
    model = nn.Sequential(model[0], rounding(), nn.GELU(), model[2], rounding()).eval()
    assert advice(build(model, x), "unfused_qdq") == {"1": 0.25, "4": 0.75}


def test_the_output_pairs_of_a_cpu_quantizer():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), torch.randn(4, 64)
    assert advice(build(with_pt2e(model, "xnnpack", x), x), "unfused_qdq") == {"0": 0.5, "2": 0.5}


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, {"1": 0, "2": 0.75}), (torch.float16, {})])
def test_an_fp32_remainder(dtype, expected):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 192)).to(dtype)
    x = torch.randn(4, 64, dtype=dtype)
    assert advice(build(quantized(model, x, modules={"2": "float"}), x), "fp32_remainder") == expected


@pytest.mark.parametrize(
    ("tokens", "head_size", "dtype", "problem"),
    [
        (64, 32, torch.float16, None),
        (64, 16, torch.float16, "heads of 16"),
        (16, 32, torch.float16, "from 32 tokens"),
        (64, 32, torch.float32, "16-bit model"),
    ],
)
@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v]
)
def test_attention_that_will_not_fuse(attend, tokens, head_size, dtype, problem):
    inputs = [torch.randn(2, 2, tokens, head_size, dtype=dtype) for _ in range(3)]
    graph = quantized(Function(lambda _, *qkv: attend(*qkv)), *inputs, format="fp8", attention=True)
    report = build(graph, *inputs, quantize_attention=True).report
    found = [entry for entry in report.advice if entry.kind == "unfused_attention"]
    assert [(problem in entry.problem, entry.share) for entry in found] == ([(True, 1)] if problem else [])


def test_attention_with_one_quantized_matmul():
    model = Function(lambda s, q, k, v: (s.q(q) @ s.k(k).mT).softmax(-1) @ v, q=rounding(), k=rounding())
    assert advice(build(model, *torch.randn(3, 2, 2, 32, 32)), "unfused_attention") == {"": 1}


def test_an_emulated_layer():
    x = torch.randn(4, 64)
    config = modelopt_config(inputs={"num_bits": (4, 3), "axis": None}, weights={"num_bits": 8, "axis": 0})
    (entry,) = build(with_modelopt(mlp(64, 64), config, x), x).report.advice
    assert (entry.name, entry.kind, entry.share) == ("0", "emulated", 1)
    assert "FP8 activations with INT8 weights" in entry.problem


def test_a_narrow_layer():
    model, x = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 45, 1)).eval(), torch.randn(1, 3, 8, 8)
    assert advice(build(with_modelopt(model, "FP8_DEFAULT", x), x), "narrow_layer") == {"0": 3 / 48}


def test_graph_breaks():
    model = nn.Sequential(
        nn.Linear(64, 64), Function(lambda _, x: torch.special.i0(x)), nn.Linear(64, 192)
    ).eval()
    compiled = build(model, torch.randn(4, 64), min_block_size=1, torch_executed_modules=["2"])
    assert advice(compiled, "graph_break") == {"1": 0, "2": 0.75}


@pytest.mark.parametrize(("recipe", "is_separate"), [("MXFP8_DEFAULT", True), ("NVFP4_DEFAULT", False)])
def test_mx_layers_have_separate_dequantize_kernels(recipe, is_separate):
    x = torch.randn(64, 256).half()
    compiled = build(with_modelopt(mlp(256, 256, dtype=x.dtype), recipe, x), x)
    assert (b"ReplCastMulCast" in compiled.engines[0].plan) == is_separate
    assert advice(compiled, "separate_dequantize") == ({"0": 1} if is_separate else {})


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_weights_that_the_builder_widens(name):
    """With its FP8 scales turned into FP32, an NVFP4 table takes 0.75 bytes a value instead of 0.56."""
    is_wide = name == "nvfp4" and Quirk.FOLDED_FP8 in choose_toolchain("sm120")[0].quirks
    table = nn.Embedding(32768, 384).eval()
    compiled = build(with_packed_weights(table, name), torch.randint(99, (4, 8)))
    assert (compiled.report.plan_bytes > 0.75 * table.weight.numel()) == is_wide
    assert bool(advice(compiled, "wide_weights")) == is_wide


@pytest.mark.parametrize("name", ["int8", "fp8", "int4", "nvfp4"])
def test_the_estimate_of_a_weights_error(name):
    model = nn.Linear(512, 512)
    model.weight.data = torch.distributions.Laplace(0, 1).sample((512, 512)) * torch.rand(512, 1)
    packed = with_packed_weights(model, name)
    (layer,) = build(packed, torch.randn(2, 512)).report.layers
    assert layer.weight_sqnr_db == pytest.approx(decibels(model.weight, packed.weight), abs=1.5)


def test_reports_as_data_from_other_versions():
    report = build(with_packed_weights(mlp(64, 64), "int8"), torch.randn(2, 64)).report
    data = json.loads(json.dumps(report.to_dict()))
    assert data["advice"][0]["kind"] == "fp32_remainder"
    assert Report.from_dict(data) == report
    del data["advice"], data["layers"][0]["precision"]
    data["layers"][0]["from_the_future"] = 1
    layers = [dataclasses.replace(report.layers[0], precision=None)]
    assert Report.from_dict(data) == dataclasses.replace(report, advice=[], layers=layers)
