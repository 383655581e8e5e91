import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import trt_quant
from tests.helpers.support import (
    Function,
    assert_verified,
    build,
    decibels,
    mlp,
    modes,
    pt2e_quantizer,
    with_pt2e,
)


def residual_network():
    def forward(m, x):
        x = m.stem(x)
        return m.head(m.pool((x + m.block(x)).relu()).flatten(1))

    def block(inputs):
        return [nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16)]

    stem = nn.Sequential(*block(3), nn.ReLU(), nn.MaxPool2d(2))
    members = {"block": nn.Sequential(*block(16)), "pool": nn.AdaptiveAvgPool2d(1), "head": nn.Linear(16, 16)}
    return Function(forward, stem=stem, **members), torch.randn(2, 3, 16, 16)


@pytest.mark.slow_except("x86-post-training")
@pytest.mark.parametrize(
    "is_qat", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["post-training", "qat"]
)
@pytest.mark.parametrize("quantizer", ["x86", "arm", "xnnpack"])
def test_a_residual_network(quantizer, is_qat):
    network, x = residual_network()
    model = with_pt2e(network, quantizer, x, is_qat=is_qat)
    compiled = build(model, x)
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    assert [layer.name for layer in compiled.report.layers] == ["stem.0", "block.0", "head"]
    assert all("int8" in layer.weight_format for layer in compiled.report.layers)
    assert modes(compiled)[-1] == "native"
    assert len(assert_verified(model, compiled, x).layers) == 3


def test_a_saved_program_with_a_dynamic_batch(tmp_path):
    x, shapes = torch.randn(4, 32), [{0: torch.export.Dim("batch", max=16)}]
    model = with_pt2e(mlp(32, 32, 32), "x86", x, dynamic_shapes=shapes)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    compiled = trt_quant.compile(program, target="sm86")
    assert modes(compiled) == ["native", "native"]
    for batch in (1, 16):
        assert_verified(program, compiled, torch.randn(batch, 32))
    assert_verified(model, build(model, x, dynamic_shapes=shapes), torch.randn(9, 32))


def test_fake_quantize_operators():
    def forward(m, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.02, 90, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(m.weight, m.scale, m.zero_point, 0, -128, 127)
        return x @ weight.T

    model, x = (
        Function(forward, weight=torch.randn(16, 32), scale=torch.rand(16) / 50 + 0.01),
        torch.randn(4, 32),
    )
    model.requires_grad_(False)
    model.register_buffer("zero_point", torch.randint(-9, 9, (16,), dtype=torch.int32))
    compiled = build(model, x)
    assert (trt_quant.detect(torch.export.export(model, (x,))), modes(compiled)) == (["pt2e"], ["native"])
    assert compiled.report.sources == ["pt2e"]
    assert decibels(model(x), compiled.simulate(x)) > 100


@pytest.mark.parametrize("fake_quantize", [pt2e.FakeQuantize, pt2e.FusedMovingAvgObsFakeQuantize])
def test_fake_quantize_modules_must_have_finished_observing(fake_quantize):
    model, x = nn.Sequential(fake_quantize(), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    model(x)
    with pytest.raises(trt_quant.TrtQuantError, match="0: the observer is still calibrating"):
        build(model, x)
    model[0].disable_observer()
    torch.testing.assert_close(build(model, x).simulate(x), model(x))


def test_a_prepared_graph_is_refused():
    x = torch.randn(4, 8)
    prepared = prepare_pt2e(torch.export.export(mlp(8, 8), (x,)).module(), pt2e_quantizer("x86"))
    with pytest.raises(trt_quant.TrtQuantError, match=r"still calibrating.*convert_pt2e"):
        build(prepared, x)


def test_fp8_keeps_the_rounding_to_integers_that_the_operator_has():
    def forward(m, x):
        arguments = 1.0, 0, -448, 448, torch.float8_e4m3fn
        codes = torch.ops.quantized_decomposed.quantize_per_tensor(x, *arguments)
        return torch.ops.quantized_decomposed.dequantize_per_tensor(codes, *arguments)

    x = torch.tensor([[0.3, 1.6, 19.2, -500.0]])
    assert build(Function(forward), x).simulate(x).tolist() == [[0, 2, 20, -448]] == forward(None, x).tolist()


def test_old_packed_modules_get_the_way_over():
    model = torch.ao.quantization.quantize_dynamic(mlp(8, 8), {nn.Linear})
    with pytest.raises(
        trt_quant.TrtQuantError, match=r"0: it is a torch\.ao Linear.*quantize_\(\).*convert_pt2e"
    ):
        build(model, torch.randn(2, 8))
