import pytest
import torch

import trt_quant
from tests.helpers.recipes import (
    CASES,
    MODELOPT,
    PT2E,
    TORCHAO,
    TORCHAO_VARIANTS,
    model_type,
    source_output,
    varying_case,
)
from tests.helpers.support import (
    assert_verified,
    build,
    build_for_this_gpu,
    decibels,
    feeders,
    mlp,
    modes,
    network_layers,
)

BYTES_A_WEIGHT = {8: 1.25, 4: 0.8}
# A plan holds up to 0.2 MB of source for each kernel, and these two need several to find their scales.
MANY_KERNELS = {"pt2e-x86-dynamic": 1.34, "torchao-nvfp4-dynamic": 0.92}
WEIGHTS = 2 * 1024 * 2048

ONE_LAYER = [
    *((case, torch.float32) for case in (*CASES, *TORCHAO_VARIANTS)),
    *((case, torch.float16) for case in (*MODELOPT, *TORCHAO)),
]
slow_except_a_sample = pytest.mark.slow_except(
    "modelopt-INT8_DEFAULT",
    "modelopt-FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    "modelopt-W4A16_NVFP4",
    "torchao-int8-dynamic-asymmetric",
    "torchao-fp8-dynamic-row",
    "torchao-int4-weight-only",
    "torchao-mxfp4",
)


@pytest.mark.slow_except(
    "modelopt-INT8_DEFAULT",
    "modelopt-INT4_BLOCKWISE_WEIGHT_ONLY",
    "modelopt-MXFP4_DEFAULT",
    "torchao-fp8-weight-only",
    "torchao-intx4-asymmetric",
    "torchao-mxfp4",
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_weights_stay_packed_in_the_plan(case):
    x = torch.randn(8, 1024, dtype=model_type(case))
    model = case.quantize(mlp(1024, 2048, 1024, dtype=x.dtype), x)
    compiled = build(model, x)
    (engine,) = compiled.engines
    assert len(engine.plan) / WEIGHTS <= MANY_KERNELS.get(case.name, BYTES_A_WEIGHT[case.bits])
    assert modes(compiled) == [case.mode] * 2
    assert trt_quant.detect(model) == [case.name.split("-")[0]]
    assert_verified(model, compiled, x)
    if case.mode == "native":
        for matmul in network_layers(compiled, "matrix_multiply"):
            assert feeders(compiled, matmul) == ["dequantize", "dequantize"]


@slow_except_a_sample
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_mode_at_rank_3_with_varying_sizes(case):
    model, x, shapes = varying_case(case)
    compiled = build(model, x, dynamic_shapes=shapes)
    assert modes(compiled) == [case.mode] * 2
    assert_verified(model, compiled, x)


def test_a_float_model_takes_two_bytes_a_weight():
    compiled = build(mlp(1024, 2048, 1024, dtype=torch.half), torch.randn(8, 1024).half())
    assert len(compiled.engines[0].plan) / WEIGHTS == pytest.approx(2, abs=0.05)


def _one_layer(case, dtype):
    x = torch.randn(3, 7, 256, dtype=dtype)
    layer = mlp(256, 128, dtype=dtype)
    model = case.quantize(layer, x)
    expected = source_output(model, x)
    return model, x, expected, decibels(expected, layer(x))


@pytest.mark.slow_except(
    "modelopt-INT8_DEFAULT-torch.float32",
    "modelopt-FP8_2D_BLOCKWISE_WEIGHT_ONLY-torch.float32",
    "modelopt-W4A16_NVFP4-torch.float32",
    "torchao-int8-dynamic-asymmetric-torch.float32",
    "torchao-fp8-dynamic-row-torch.float32",
    "torchao-int4-weight-only-torch.float32",
    "torchao-mxfp4-torch.float32",
    "torchao-int8-weight-only-tensor-torch.float32",
    "torchao-int8-dynamic-smoothed-torch.float32",
    "torchao-intx8-asymmetric-torch.float32",
    "torchao-mxfp8-floor-torch.float32",
    "modelopt-INT8_SMOOTHQUANT-torch.float16",
    "modelopt-INT4_BLOCKWISE_WEIGHT_ONLY-torch.float16",
    "modelopt-MXFP8_DEFAULT-torch.float16",
    "torchao-int8-static-torch.float16",
    "torchao-fp8-dynamic-block-torch.float16",
    "torchao-intx4-int8-dynamic-torch.float16",
)
@pytest.mark.parametrize(("case", "dtype"), ONE_LAYER, ids=str)
def test_one_layer_is_far_closer_to_its_library_than_float_is(case, dtype):
    model, x, expected, float_layer = _one_layer(case, dtype)
    compiled = build(model, x)
    assert decibels(expected, compiled.simulate(x)) >= float_layer + 15
    assert_verified(model, compiled, x)


@slow_except_a_sample
@pytest.mark.parametrize("case", [case for case in CASES if case not in PT2E], ids=str)
def test_bf16_models_verify(case):
    model, x, _, _ = _one_layer(case, torch.bfloat16)
    compiled = build(model, x)
    assert compiled.simulate(x).dtype == torch.bfloat16
    assert_verified(model, compiled, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), ONE_LAYER, ids=str)
def test_the_engine_agrees_with_the_simulator_and_the_library(case, dtype):
    model, x, expected, float_layer = _one_layer(case, dtype)
    compiled = build_for_this_gpu(model, x)
    result = compiled(x.cuda())
    assert decibels(compiled.simulate(x), result) >= float_layer + 15
    assert decibels(expected, result) >= float_layer + 15
