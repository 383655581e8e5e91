"""Faults in every format and kind of layer must fail, and correct engines must pass on any input.

Each fault is put into the network that the builder got, as a wrong converter would.
"""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trt_quant
from tests.helpers.packing import with_packed_weights
from tests.helpers.recipes import CASES, PT2E, model_type
from tests.helpers.support import Function, assert_verified, build, mlp, network_layers, with_modelopt
from trt_quant.simulator import Network
from trt_quant.simulator.network import Layer

FAULTS = {
    "a scale that is off by 5%": lambda shape: torch.full(shape, 1.05),
    "one wrong element": lambda shape: (
        torch.ones(shape).flatten().index_fill(0, torch.tensor(5), -8).view(shape)
    ),
}


def verify_with_fault(model, compiled, x, layer, factors):
    """Verify with the layer's result multiplied by `factors`."""
    (engine,) = compiled.engines
    sound, (name,) = engine.network, layer.outputs
    stated = sound.tensors[name]
    added = [
        Layer(layer.name, layer.kind, layer.inputs, ["right"], layer.attributes),
        Layer(
            "factors",
            "constant",
            [],
            ["factors"],
            {
                "weights": factors(stated.shape).to(stated.torch_dtype),
                "shape": list(stated.shape),
                "dtype": stated.dtype,
            },
        ),
        Layer("fault", "elementwise", ["right", "factors"], [name], {"op": "prod"}),
    ]
    layers = [*(other for other in sound.layers if other is not layer), *added]
    tensors = {**sound.tensors, "right": stated, "factors": stated}
    engine.network = Network(sound.inputs, sound.outputs, layers, tensors)
    try:
        return trt_quant.verify(model, compiled, [x])
    finally:
        engine.network = sound


def assert_every_fault_is_found(model, compiled, x, kinds):
    assert_verified(model, compiled, x)
    layers = [layer for layer in network_layers(compiled) if layer.kind in kinds]
    assert layers
    for layer, (fault, factors) in itertools.product(layers, FAULTS.items()):
        if layer.kind != "dequantize" or "scale" in fault:
            assert not verify_with_fault(model, compiled, x, layer, factors), f"{fault} in {layer.name}"


@pytest.mark.slow_except("modelopt-FP8_DEFAULT", "modelopt-MXFP4_DEFAULT", "pt2e-x86")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_faults_in_every_format(case):
    x = torch.randn(2, 8, 128, dtype=model_type(case))
    model = case.quantize(mlp(128, 128, 128, dtype=x.dtype), x)
    assert_every_fault_is_found(model, build(model, x), x, ("matrix_multiply", "dequantize"))


def attend(m, x):
    return F.scaled_dot_product_attention(m.q(x), x, x)


LAYERS = {
    "convolution": lambda: (nn.Conv2d(32, 32, 3), torch.randn(2, 32, 5, 5)),
    "deconvolution": lambda: (nn.ConvTranspose1d(32, 32, 2), torch.randn(2, 32, 5)),
    "gather": lambda: (nn.Embedding(50, 32), torch.randint(50, (2, 5))),
    "softmax": lambda: (Function(attend, q=nn.Linear(32, 32)), torch.randn(2, 2, 5, 32)),
    "normalization": lambda: (nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), torch.randn(2, 5, 32)),
    "pooling": lambda: (nn.Sequential(nn.Conv2d(32, 32, 1), nn.AvgPool2d(2)), torch.randn(2, 32, 4, 4)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_faults_in_every_kind_of_layer(kind, dtype):
    layer, x = LAYERS[kind]()
    x = x.to(dtype) if x.is_floating_point() else x
    model = nn.Sequential(layer).to(dtype).eval()
    model = (
        with_packed_weights(model, "int8") if kind == "gather" else with_modelopt(model, "INT8_DEFAULT", x)
    )
    assert_every_fault_is_found(model, build(model, x), x, (kind, "attention"))


def false_alarms(model, shape, dtype, seeds):
    inputs = [
        torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype) for seed in range(seeds)
    ]
    compiled = build(model, inputs[0])
    return [result for x in inputs if not (result := trt_quant.verify(model, compiled, [x]))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_no_false_alarm_for_one_output_near_zero(dtype):
    (case,) = (case for case in CASES if case.name == "torchao-int8-weight-only")
    model = case.quantize(mlp(64, 64, 1, dtype=dtype), None)
    assert false_alarms(model, (1, 64), dtype, 100) == []


def test_one_output_is_still_judged():
    model, x = mlp(64, 1, dtype=torch.float16), torch.randn(1, 64).half()
    other = copy.deepcopy(model)
    other[0].bias.data += 0.01
    assert not trt_quant.verify(other, build(model, x), [x])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_false_alarm_in_any_format(case):
    for dtype in [torch.float32] if case in PT2E else [torch.float16, torch.bfloat16]:
        model = case.quantize(mlp(128, 128, 128, dtype=dtype), torch.randn(1, 2, 128, dtype=dtype))
        assert false_alarms(model, (1, 2, 128), dtype, 25) == []
