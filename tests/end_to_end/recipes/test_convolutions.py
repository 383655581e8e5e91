import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.support import (
    assert_verified,
    build,
    decibels,
    feeders,
    modelopt_config,
    modes,
    network_layers,
    with_modelopt,
    with_pt2e,
)
from trt_quant.upstream import IS_RTX, trt

INT8_MODE = "emulated" if IS_RTX and trt.__version__.startswith("1.6") else "native"
MODES = {"INT8_DEFAULT": INT8_MODE, "FP8_DEFAULT": "native", "INT8_WEIGHT_ONLY": "emulated"}
LAYERS = {
    "1d": (lambda: nn.Conv1d(32, 32, 3, stride=2, padding=1), (2, 32, 20)),
    "2d": (lambda: nn.Conv2d(32, 48, 3, padding=2, dilation=2), (2, 32, 9, 9)),
    "2d-same": (lambda: nn.Conv2d(32, 32, (1, 4), padding="same", bias=False), (2, 32, 9, 9)),
    "2d-reflect": (lambda: nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"), (1, 32, 9, 9)),
    "3d": (lambda: nn.Conv3d(32, 32, 3, padding=1), (1, 32, 4, 5, 6)),
    "grouped": (lambda: nn.Conv2d(64, 64, 3, groups=2), (2, 64, 8, 8)),
    "depthwise": (lambda: nn.Conv2d(32, 32, 3, groups=32, padding=1), (2, 32, 8, 8)),
}
TRANSPOSED = {
    "transposed-1d": (lambda: nn.ConvTranspose1d(32, 48, 3, stride=2), (2, 32, 10)),
    "transposed-2d": (lambda: nn.ConvTranspose2d(32, 48, 3, 2, padding=1, output_padding=1), (2, 32, 6, 6)),
    "transposed-3d": (lambda: nn.ConvTranspose3d(32, 32, 2, stride=2), (1, 32, 3, 3, 3)),
    "transposed-grouped": (lambda: nn.ConvTranspose2d(64, 64, 2, stride=2, groups=2), (1, 64, 5, 5)),
}


def make(name, dtype=torch.float32):
    make_layer, shape = (LAYERS | TRANSPOSED)[name]
    return nn.Sequential(make_layer()).to(dtype).eval(), torch.randn(shape, dtype=dtype)


def check(layer, model, x, **options):
    compiled = build(model, x, **options)
    assert len(compiled.engines) == 1
    assert decibels(model(x), compiled.simulate(x)) >= decibels(model(x), layer(x)) + 15
    assert_verified(model, compiled, x)
    if modes(compiled) == ["native"]:
        (convolution,) = network_layers(compiled, "convolution") + network_layers(compiled, "deconvolution")
        assert feeders(compiled, convolution)[:2] == ["dequantize", "dequantize"]
    return compiled


@pytest.mark.slow_except(
    "1d-INT8_DEFAULT-torch.float32",
    "1d-INT8_WEIGHT_ONLY-torch.float16",
    "2d-INT8_WEIGHT_ONLY-torch.float32",
    "2d-same-FP8_DEFAULT-torch.float16",
    "2d-reflect-FP8_DEFAULT-torch.float32",
    "3d-INT8_DEFAULT-torch.float16",
    "grouped-INT8_DEFAULT-torch.float32",
    "grouped-INT8_WEIGHT_ONLY-torch.float16",
    "depthwise-INT8_WEIGHT_ONLY-torch.float32",
    "transposed-1d-FP8_DEFAULT-torch.float16",
    "transposed-2d-FP8_DEFAULT-torch.float32",
    "transposed-3d-INT8_DEFAULT-torch.float16",
    "transposed-grouped-INT8_DEFAULT-torch.float32",
    "transposed-grouped-INT8_WEIGHT_ONLY-torch.float16",
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("preset", MODES)
@pytest.mark.parametrize("name", LAYERS | TRANSPOSED)
def test_modelopt(name, preset, dtype):
    layer, x = make(name, dtype)
    # No convolution reads a weight-only format, and the transposed and grouped ones compute in float.
    has_no_kernel = name in (*TRANSPOSED, "grouped", "depthwise")
    expected = "emulated" if has_no_kernel else MODES[preset]
    assert modes(check(layer, with_modelopt(layer, preset, x), x)) == [expected]


@pytest.mark.parametrize("name", ["transposed-1d", "transposed-2d"])
def test_a_transposed_convolution_with_scales_along_its_outputs_gets_plain_dequantizes(name):
    layer, x = make(name)
    config = modelopt_config({"num_bits": (4, 3)}, {"num_bits": (4, 3), "axis": 1})
    compiled = check(layer, with_modelopt(layer, config, x), x)
    assert feeders(compiled, *network_layers(compiled, "deconvolution"))[:2] == ["dequantize"] * 2


@pytest.mark.parametrize("name", ["1d", "2d", "2d-reflect", "grouped", "depthwise"])
def test_asymmetric_activations_with_padding(name):
    layer, x = make(name)
    x = x.relu() - 0.3
    assert modes(check(layer, with_pt2e(layer, "xnnpack", x), x)) == [INT8_MODE]


@pytest.mark.parametrize("preset", ["INT8_DEFAULT", "FP8_DEFAULT"])
def test_circular_padding_after_the_quantizer_is_not_called_weight_only(preset):
    layer = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, padding_mode="circular")).eval()
    x = torch.randn(1, 32, 9, 9)
    assert modes(check(layer, with_modelopt(layer, preset, x), x)) == ["emulated"]


def test_unsigned_activations():
    layer, x = make("2d")
    model = with_modelopt(layer, modelopt_config({"unsigned": True}, {"axis": 0}), x.abs())
    assert modes(check(layer, model, x.abs())) == [INT8_MODE]


@pytest.mark.parametrize(
    "config",
    [
        "INT8_DEFAULT",
        "INT8_WEIGHT_ONLY",
        "FP8_DEFAULT",
        modelopt_config(None, {"num_bits": (4, 3), "axis": 0}),
    ],
    ids=["int8", "int8-weight-only", "fp8", "fp8-weight-only"],
)
def test_the_kernel_stays_packed(config):
    layer, x = nn.Sequential(nn.Conv2d(512, 512, 3)).half().eval(), torch.randn(1, 512, 4, 4).half()
    assert build(with_modelopt(layer, config, x), x).report.plan_bytes <= 1.25 * layer[0].weight.numel()


@pytest.mark.skipif(INT8_MODE == "native", reason="this TensorRT builds INT8 convolutions")
def test_emulation_says_why_once_and_can_be_refused():
    layers = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 1)).eval()
    x = torch.randn(1, 32, 8, 8)
    model = with_modelopt(layers, "INT8_DEFAULT", x)
    with pytest.warns(trt_quant.TrtQuantWarning, match="2 layers emulated") as caught:
        compiled = trt_quant.compile(model, [x], target="sm89")
    assert len(caught) == 1
    assert all("1.6 builds no INT8 convolution; 1.7 does" in layer.reason for layer in compiled.report.layers)
    with pytest.raises(trt_quant.TrtQuantError, match=r"0, 1: TensorRT-RTX 1\.6"):
        trt_quant.compile(model, [x], target="sm89", require_native=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS | TRANSPOSED)
def test_the_engine_agrees_with_the_simulator_and_the_model(name):
    layer, x = make(name, torch.float16)
    model = with_modelopt(layer, "INT8_DEFAULT", x)
    compiled = build(model, x, target=None)
    for expected in (model(x), compiled.simulate(x)):
        assert decibels(expected, compiled(x)) >= decibels(model(x), layer(x)) + 15


@pytest.mark.parametrize(
    ("preset", "mode"),
    [("INT8_DEFAULT", "native"), ("FP8_DEFAULT", "native"), ("INT8_WEIGHT_ONLY", "weight_only")],
)
def test_a_patch_embedding_runs_as_a_matmul(preset, mode):
    layer, x = nn.Sequential(nn.Conv2d(3, 64, (8, 4), (8, 4))).half().eval(), torch.randn(2, 3, 32, 24).half()
    model = with_modelopt(layer, preset, x)
    compiled = build(model, x)
    assert [(row.kind, row.mode) for row in compiled.report.layers] == [("convolution", mode)]
    assert decibels(model(x), compiled.simulate(x)) >= decibels(model(x), layer(x)) + 15
    assert_verified(model, compiled, x)
