"""The report's kernels and cost, against arithmetic on the shapes."""

import json
import re
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn

import trt_quant
from tests.helpers.cli import run
from tests.helpers.packing import with_packed_weights
from tests.helpers.support import build, mlp, modes, with_modelopt
from tests.helpers.transformers import token_ids, transformer, varying
from trt_quant import TrtQuantError, TrtQuantWarning
from trt_quant.formats import INT8, Format, PackedWeight, attach_weight
from trt_quant.report import Report


def half(*shape):
    return torch.randn(shape).half()


def test_a_kernel_has_its_layer_types_bytes_and_time():
    model = with_packed_weights(nn.Sequential(nn.Linear(1024, 2048, bias=False)).half().eval(), "int4")
    report = build(model, half(8, 1024), target="sm89").report
    (kernel,) = report.kernels
    assert (kernel.kind, kernel.layers, kernel.multiply_adds) == ("matmul", ["0"], 8 * 1024 * 2048)
    assert (kernel.input_types, sorted(kernel.weight_types)) == (["float16"], ["float16", "int4"])
    moved = 2 * 8 * (1024 + 2048) + 2048 * (1024 // 2 + 2 * 8)
    assert kernel.bytes_moved == pytest.approx(moved, abs=16)
    # An L40S sustains 80% of 864 GB a second, and a launch counts as 3 microseconds.
    assert report.cost.estimated_ms == pytest.approx(0.003 + moved / (0.8 * 864e6), rel=1e-4)
    assert (report.cost.launches, report.cost.bytes_moved, report.cost.gpu) == (1, kernel.bytes_moved, "L40S")
    assert report.layers[0].precision == "fp16"


def test_many_rows_are_bound_by_arithmetic():
    x = half(8, 4096)
    model = with_modelopt(mlp(4096, 4096, dtype=x.dtype), "INT8_DEFAULT", x)
    report = build(model, trt_quant.Input((8192, 4096), dtype=x.dtype), target="sm80").report
    (matmul,) = (kernel for kernel in report.kernels if kernel.kind == "matmul")
    assert matmul.estimated_ms == pytest.approx(0.003 + 2 * 8192 * 4096**2 / (0.65 * 624e9), rel=1e-3)
    assert report.layers[0].precision == "int8"


def test_a_gather_counts_the_rows_that_it_picks():
    report = build(nn.Embedding(50000, 64).half().eval(), torch.randint(99, (4, 8))).report
    assert report.cost.bytes_moved == 32 * (8 + 2 * 2 * 64)


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("name", ["bert", "qwen2"])
def test_sizes_that_vary_count_at_their_optimum(name):
    model = with_modelopt(transformer(name), "FP8_DEFAULT", token_ids(1, 8))
    fixed, open_ = (build(model, ids).report.kernels for ids in (token_ids(4, 96), varying(4, 96)))

    def matmuls(kernels):
        return [kernel.bytes_moved for kernel in kernels if kernel.kind == "matmul"]

    # With fixed shapes, the builder also fuses the pooler's slice and pads the head.
    assert matmuls(open_)[:4] == matmuls(fixed)[:4]
    total = [sum(kernel.bytes_moved for kernel in kernels) for kernels in (fixed, open_)]
    assert total[1] == pytest.approx(total[0], rel=0.1)


def test_a_weight_that_is_dequantized_apart_is_emulated():
    model, x = with_packed_weights(mlp(2048, 2048).half(), "nvfp4"), half(8, 2048)
    with pytest.warns(TrtQuantWarning, match=r"1 layer emulated.*no faster than FP16.*Use INT4") as caught:
        report = trt_quant.compile(model, [x], target="sm120").report
    assert len(caught) == 1
    assert (report.kernels[0].kind, report.kernels[0].layers, report.layers[0].mode) == (
        "dequantize",
        ["0"],
        "emulated",
    )
    assert (report.advice[0].kind, report.advice[0].name) == ("separate_dequantize", "0")
    with pytest.raises(TrtQuantError, match=r"0: TensorRT-RTX .* dequantizes its NVFP4 weight"):
        build(model, x, require_native=True)


@pytest.mark.parametrize("compare_fp16", [False, True])
@pytest.mark.parametrize(("rows", "is_faster"), [(8, True), (2048, False)])
def test_an_engine_that_gains_nothing_is_warned_of(rows, is_faster, compare_fp16):
    model = with_packed_weights(mlp(1024, 2048, 1024).half(), "int4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trt_quant.compile(model, [half(rows, 1024)], target="sm86", compare_fp16=compare_fp16)
    messages = [str(warning.message) for warning in caught]
    assert ["no faster than FP16" in text and "quantize its input" in text for text in messages] == [True] * (
        not is_faster
    )


@pytest.mark.slow_except("INT8_SMOOTHQUANT-torch.float16")
@pytest.mark.parametrize(
    ("recipe", "dtype"), [("INT8_SMOOTHQUANT", torch.half), ("FP8_DEFAULT", torch.float32)], ids=str
)
def test_the_twin_costs_what_the_fp16_model_does(recipe, dtype):
    model, ids = transformer("bert"), token_ids(2, 32)
    expected = build(model, ids).report.cost
    report = build(with_modelopt(model.to(dtype), recipe, ids), ids, compare_fp16=True).report
    assert (report.fp16_cost.launches, report.fp16_cost.bytes_moved) == (
        expected.launches,
        expected.bytes_moved,
    )
    assert "Against FP16: " in str(report)


def test_advice_is_ranked_by_time_and_not_by_multiply_adds():
    """The convolution has more multiply-adds, and the large weight takes longer to read."""
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.Flatten(), nn.Linear(64 * 256, 512)
    report = build(
        with_packed_weights(nn.Sequential(*layers).half().eval(), "nvfp4"), half(1, 64, 16, 16)
    ).report
    assert [entry.name for entry in report.advice] == ["2", "0"]
    assert report.advice[0].share < report.advice[1].share


def test_kernels_are_saved_and_shown(tmp_path):
    compiled = build(with_packed_weights(mlp(256, 64).half(), "int4"), half(8, 256), compare_fp16=True)
    report, file = compiled.report, tmp_path / "m.trtq"
    compiled.save(file)
    assert trt_quant.load(file).report == Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    printed = run("inspect", file, "--html", tmp_path / "m.html").out
    for text in (str(report.details()), printed, (tmp_path / "m.html").read_text()):
        assert report.kernels[0].name in text
        assert f"an estimated {report.cost.estimated_ms:.3f} ms on RTX 5090" in text
    assert modes(compiled) == ["weight_only"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the inspector would give the list")
def test_the_users_own_logger_does_not_hide_the_list():
    code = """
import tensorrt_rtx as trt
builder = trt.Builder(logger := trt.Logger(trt.Logger.INTERNAL_ERROR))
import torch, trt_quant
report = trt_quant.compile(torch.nn.Linear(8, 8).eval(), [torch.randn(2, 8)], target="sm89").report
print([kernel.kind for kernel in report.kernels], report.cost.launches)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == "['matmul'] 1\n"


def test_a_16_bit_model_is_not_told_to_become_one_where_lowering_upcasts():
    layer = nn.Linear(256, 64).half().eval()
    attach_weight(layer, PackedWeight.quantize(layer.weight, Format(INT8, (1, 32))))
    report = build(layer, half(4, 256), target="sm89").report
    assert [one.mode for one in report.layers] == ["weight_only"]
    assert "fp32_remainder" not in [one.kind for one in report.advice]


def vit():
    config = transformers.ViTConfig(
        hidden_size=128, num_attention_heads=2, intermediate_size=512, num_hidden_layers=1, image_size=128
    )
    config.num_labels = 100
    return transformers.ViTForImageClassification(config).eval()


@pytest.mark.slow_except("w8a8")
@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("w8a8", "quantizing adds between them.*'auto'"),
        ("int8", r"in FP32\. Compile with enabled_precisions"),
    ],
    ids=["w8a8", "int8"],
)
def test_the_warning_names_a_cause_as_large_as_the_loss(recipe, cause):
    model = trt_quant.quantize(vit(), recipe, [torch.randn(2, 3, 128, 128)], target="sm89")
    with pytest.warns(TrtQuantWarning) as caught:
        compiled = trt_quant.compile(model, [trt_quant.Input((512, 3, 128, 128))], target="sm89")
    (text,) = (str(one.message) for one in caught if "no faster" in str(one.message))
    assert re.search(cause, text)
    assert "classifier" not in text
    if recipe == "w8a8":
        assert compiled.report.advice == []
