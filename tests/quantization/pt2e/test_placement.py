import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.pt2e import Block, calls, formats, is_dequantized, quantized, scale_of
from tests.helpers.support import DTYPES, Function, assert_verified, build, decibels, mlp, modes
from trt_quant import TrtQuantWarning
from trt_quant.targets import capabilities
from trt_quant.upstream.toolchain import choose_toolchain

both_formats = pytest.mark.parametrize("format", ["int8", "fp8"])
int8_and_slowly_fp8 = pytest.mark.parametrize("format", ["int8", pytest.param("fp8", marks=pytest.mark.slow)])


def expected_mode(format, operation):
    return (
        "emulated"
        if capabilities.missing_kernel(format, operation, choose_toolchain("sm120")[0])
        else "native"
    )


def compiled_soundly(graph, *inputs):
    compiled = build(graph, *inputs)
    assert_verified(graph, compiled, *inputs)
    assert not {"unfused_qdq", "float_skip", "one_operand"} & {
        advice.kind for advice in compiled.report.advice
    }
    return compiled


@pytest.mark.parametrize(
    ("format", "qat"),
    [
        pytest.param("int8", False, id="int8-ptq", marks=pytest.mark.slow),
        pytest.param("fp8", False, id="fp8-ptq"),
        pytest.param("int8", True, id="int8-qat", marks=pytest.mark.slow),
        pytest.param("fp8", True, id="fp8-qat", marks=pytest.mark.slow),
    ],
)
def test_residual_blocks(format, qat):
    model, x = nn.Sequential(Block(32, 32), Block(32, 48)), torch.randn(4, 32, 8, 8)
    graph = quantized(model, x, format=format, qat=qat)
    assert not calls(graph, "batch_norm")
    assert not any(is_dequantized(relu.args[0]) for relu in calls(graph, "relu"))
    adds = calls(graph, "aten.add")
    assert [[is_dequantized(operand) for operand in add.args] for add in adds] == [[False, True]] * 2
    assert scale_of(graph, adds[0].args[1]) == scale_of(graph, calls(graph, "aten.conv")[0].args[0])
    assert modes(compiled_soundly(graph, x)) == [expected_mode(format, "convolution")] * 5


@pytest.mark.parametrize(("between", "is_quantized"), [(nn.ReLU(), True), (nn.LayerNorm(32), False)])
def test_the_skip_of_a_linear_layer_is_quantized_only_where_the_sum_is(between, is_quantized):
    model = Function(lambda s, x: s.b(s.between(x + s.a(x))), a=mlp(32, 32), between=between, b=mlp(32, 32))
    graph = quantized(model, x := torch.randn(2, 8, 32))
    assert is_dequantized(calls(graph, "aten.add")[0].args[0]) == is_quantized
    assert modes(compiled_soundly(graph, x)) == ["native"] * 2


@int8_and_slowly_fp8
@pytest.mark.parametrize(
    ("layer", "weight_shape", "axis", "input_shape"),
    [
        (F.linear, (48, 32), 0, (2, 5, 32)),
        (torch.matmul, (32, 48), 1, (2, 5, 32)),
        (lambda x, w: torch.addmm(torch.ones(48), x, w), (32, 48), 1, (5, 32)),
        (lambda x, w: x @ w.t(), (48, 32), 0, (5, 32)),
        (F.conv1d, (48, 32, 3), 0, (2, 32, 8)),
        (lambda x, w: F.conv2d(x, w, padding="same"), (48, 32, 3, 3), 0, (2, 32, 6, 6)),
        (F.conv3d, (48, 32, 2, 2, 2), 0, (1, 32, 4, 4, 4)),
        (F.conv_transpose2d, (32, 48, 2, 2), 1, (2, 32, 4, 4)),
    ],
    ids=["linear", "matmul", "addmm", "transposed", "conv1d", "conv2d", "conv3d", "deconvolution"],
)
def test_weights_have_a_symmetric_scale_for_each_output(format, layer, weight_shape, axis, input_shape):
    weight, x = torch.randn(weight_shape), torch.randn(input_shape) + 1
    model = Function(lambda self, x: layer(x, self.weight), weight=weight)
    graph = quantized(model, x, format=format)
    scales = sorted((scale_of(graph, node).flatten() for node in calls(graph, "dequantize")), key=len)
    largest = {"int8": 127, "fp8": 448}[format]
    torch.testing.assert_close(scales[0][0], x.abs().max() / largest)
    torch.testing.assert_close(scales[1], weight.movedim(axis, 0).flatten(1).abs().amax(1) / largest)
    (entry,) = compiled_soundly(graph, x).report.layers
    mode = expected_mode(format, "convolution" if len(weight_shape) > 2 else "matmul")
    assert entry.mode == ("emulated" if layer is F.conv_transpose2d else mode)
    assert entry.input_format == f"{format} per tensor"


@int8_and_slowly_fp8
@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)], ids=str)
def test_concatenation_and_pooling_share_one_scale(format, pool):
    model = Function(
        lambda s, x: s.head(s.pool(torch.cat([s.a(x).relu(), 5 * s.b(x)], 1))),
        a=nn.Conv2d(32, 32, 1),
        b=nn.Conv2d(32, 32, 1),
        pool=pool,
        head=nn.Conv2d(64, 32, 1),
    )
    graph = quantized(model, x := torch.randn(2, 32, 8, 8), format=format)
    operands = [
        *calls(graph, "cat")[0].args[0],
        calls(graph, "pool")[0].args[0],
        calls(graph, "aten.conv")[2].args[0],
    ]
    shared = (5 * model.b(x)).abs().max().item() / {"int8": 127, "fp8": 448}[format]
    assert [float(scale_of(graph, operand)) for operand in operands] == pytest.approx([shared] * 4)
    compiled_soundly(graph, x)


def test_a_pool_with_ceil_mode_gets_no_stray_pair():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(32, 32, 1))
    graph = quantized(model, x := torch.randn(2, 32, 8, 8), format="fp8")
    assert modes(compiled_soundly(graph, x)) == ["native"] * 2


def test_pooling_that_a_float_layer_reads_is_not_rounded():
    model = Function(lambda s, x: (s.a(y := F.max_pool2d(x, 2)), y.exp()), a=nn.Conv2d(32, 32, 1))
    graph = quantized(model, x := torch.randn(2, 32, 8, 8))
    assert torch.equal(graph(x)[1], model(x)[1])


def test_layers_that_run_badly_stay_float():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 7), nn.Conv2d(32, 16, 1),
        nn.Flatten(), nn.Linear(16, 32), nn.Linear(32, 10),
    )  # fmt: skip
    x = torch.randn(2, 3, 11, 11)
    for format, expected in (("int8", {"2", "3", "5"}), ("fp8", {"5"})):
        found = formats(quantized(model, x, format=format))
        assert {name for name in found if found[name] == format} == expected
    assert formats(quantized(model, x, modules={"0": "int8"}))["0"] == "int8"
    with pytest.warns(TrtQuantWarning, match="found no layer"):
        quantized(mlp(8, 8), torch.randn(2, 8))


@both_formats
def test_attention_as_matmuls(format):
    model = Function(lambda _, q, k, v: (q @ k.mT / 32**0.5).softmax(-1) @ v)
    inputs = [torch.randn(2, 2, 32, 32) for _ in range(3)]
    graph = quantized(model, *inputs, format=format)
    assert modes(compiled_soundly(graph, *inputs)) == ["native"] * 2
    assert decibels(model(*inputs), graph(*inputs)) > 20


@both_formats
@pytest.mark.parametrize("attention", [None, True, False])
def test_fused_attention_is_quantized_on_request(format, attention):
    model = Function(
        lambda s, q, k, v: s.out(F.scaled_dot_product_attention(q, k, v)), out=mlp(32, 32)
    ).half()
    inputs = [torch.randn(2, 2, 64, 32).half() for _ in range(3)]
    graph = quantized(model, *inputs, format=format, attention=attention)
    compiled = build(graph, *inputs, quantize_attention=True, require_native=True)
    assert modes(compiled) == ["native" if attention else "float", "native"]
    assert_verified(graph, compiled, *inputs)


def test_a_transformer_layer_with_dynamic_shapes():
    model, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), torch.randn(2, 40, 64)
    shapes = ({1: torch.export.Dim("tokens", min=2, max=64)},)
    graph = quantized(model, x, format="fp8", dynamic_shapes=shapes)
    compiled = build(graph, x, dynamic_shapes=shapes)
    assert modes(compiled) == ["native", "float", "native", "native", "native"]
    assert_verified(graph, compiled, x[:, :33])


@int8_and_slowly_fp8
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_float_type(format, dtype):
    model, x = mlp(64, 64, 32, dtype=dtype), torch.randn(8, 64, dtype=dtype)
    model[0].weight.data[3] = 0
    graph = quantized(model, x, format=format)
    assert graph(x).dtype == dtype
    assert decibels(model(x), graph(x)) > 24
    assert modes(compiled_soundly(graph, x)) == ["native"] * 2
