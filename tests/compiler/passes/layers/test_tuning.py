"""The rewrites for speed keep the numbers. Nothing is built here."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers.lowering import evaluate, layers, lowered, operators
from tests.helpers.support import Function, decibels
from trt_quant.compiler.passes.layers.scales import with_one_scale
from trt_quant.formats import (
    FP8,
    INT4,
    INT8,
    MXFP8,
    NVFP4,
    PER_ROW,
    WHOLE,
    Format,
    InputQuantizer,
    PackedWeight,
    attach_input_quantizer,
    attach_weight,
)
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.marks import marks
from trt_quant.ir.operators import aten


def packed(layer, format, input_scale=None, gain=1.0):
    weight = layer.weight.detach() * gain
    global_scale = weight.abs().max().float() / (6 * 448) if format == NVFP4 else None
    attach_weight(layer, PackedWeight.quantize(weight, format, global_scale))
    if input_scale is not None:
        attach_input_quantizer(layer, InputQuantizer(Format(format.element), scale=torch.tensor(input_scale)))
    return layer


def gated(first, second):
    return Function(lambda s, x: s.a(x).repeat(1, 1, 2).sigmoid() * s.b(x), a=first, b=second)


@pytest.mark.parametrize(
    ("format", "input_scale"),
    [
        (Format(INT8, PER_ROW), None),
        (Format(INT8, PER_ROW), 0.03),
        (Format(FP8), 0.01),
        (Format(FP8, (24, 32)), None),
        (Format(INT4, (1, 32)), None),
        (NVFP4, None),
        (MXFP8, None),
    ],
    ids=lambda item: item.describe() if isinstance(item, Format) else str(item),
)
def test_layers_with_one_input_are_merged_in_every_format(format, input_scale):
    first = packed(nn.Linear(64, 32, bias=False), format, input_scale)
    model, x = gated(first, packed(nn.Linear(64, 64), format, input_scale, gain=5)), torch.randn(2, 5, 64)
    graph = lowered(model, x)
    assert layers(graph) == [["a", "b"]]
    assert decibels(model(x), evaluate(graph, x)) > 120
    decisions = next(marks(node).decisions for node in graph.calls() if marks(node).decisions)
    assert [one.multiply_adds for one in decisions] == [10 * 64 * 32, 10 * 64 * 64]
    assert [one.weight_bytes for one in decisions] == [
        model.a.weight_packed.nbytes,
        model.b.weight_packed.nbytes,
    ]


@pytest.mark.parametrize(
    ("format", "input_scale", "gain", "settings"),
    [
        (Format(INT8, PER_ROW), 0.02, 1, {}),
        (Format(INT4, (1, 32)), 0.03, 1, {}),
        (Format(INT8, PER_ROW), 0.03, 1, {"torch_executed_modules": ["b"]}),
    ],
    ids=["another input scale", "another format", "one is left to PyTorch"],
)
def test_layers_that_differ_stay_apart(format, input_scale, gain, settings):
    first = packed(nn.Linear(64, 32), Format(INT8, PER_ROW), 0.03)
    model = gated(first, packed(nn.Linear(64, 64), format, input_scale, gain))
    assert layers(lowered(model, torch.randn(2, 5, 64), **settings)) == [["a"], ["b"]]


def test_a_merged_weight_that_is_used_twice_is_stored_once():
    block = gated(*(packed(nn.Linear(64, outputs), Format(INT4, (1, 32))) for outputs in (32, 64)))
    graph = lowered(nn.Sequential(block, block).eval(), torch.randn(2, 5, 64))
    assert len({graph.value(node.args[0]).data_ptr() for node in graph.calls(DEQUANTIZE)}) == 1


@given(st.sampled_from([INT8, FP8]), st.integers(4, 16), st.floats(1e-7, 100))
def test_one_scale_keeps_the_weight_and_the_largest_sum_fits_fp16(element, log_terms, step):
    weight = PackedWeight.quantize(torch.randn(2, 2**log_terms), Format(element, PER_ROW))
    if found := with_one_scale(weight, 0, step):
        codes, factor = found
        assert torch.equal(codes() * factor[:, None], weight())
        assert 2**log_terms * element.low**2 * step * float(codes.scale) < 65504
    else:
        assert 2**log_terms * element.low**2 * step > 2**34


@pytest.mark.parametrize("element", [INT8, FP8], ids=lambda element: element.name)
@pytest.mark.parametrize("size", [1e-3, 1.0, 200.0])
def test_channel_scales_far_apart_neither_overflow_nor_vanish(element, size):
    """All products have one sign, which gives the largest sums."""
    layer = nn.Linear(4096, 16, bias=False)
    layer.weight.data = torch.logspace(-4.5, -1.5, 16)[:, None] * (1 + torch.rand(16, 4096)) / 2
    model = packed(layer.half(), Format(element, PER_ROW), size / element.high).eval()
    x = torch.full((2, 4096), size).half()
    graph = lowered(model, x)
    assert graph.value(next(graph.calls(DEQUANTIZE)).args[1]).numel() == 1
    exact = x.double() @ (model.weight_packed.codes().double() * model.weight_packed.scale.double()).T
    torch.testing.assert_close(evaluate(graph, x).double(), exact, rtol=2**-9, atol=0)


def test_int8_blocks_become_two_int4_halves_for_few_rows_only():
    model = packed(nn.Linear(128, 32), Format(INT8, (1, 32))).eval()
    for rows, shape in ((4, [64, 128]), (1024, [32, 128])):
        graph = lowered(model, x := torch.randn(rows, 128))
        assert next(graph.calls(DEQUANTIZE)).args[4] == shape
        assert decibels(model(x), evaluate(graph, x)) > 120


@pytest.mark.parametrize(("next_scale", "quantizers"), [(0.01, 1), (0.02, 2)])
def test_fp8_rounding_moves_behind_a_max_pool(next_scale, quantizers):
    first, second = (InputQuantizer(Format(FP8), scale=torch.tensor(scale)) for scale in (0.01, next_scale))
    model, x = nn.Sequential(first, nn.MaxPool2d(3, 2, 1), second).eval(), torch.randn(2, 4, 9, 9)
    graph = lowered(model, x)
    assert operators(graph) == ["max_pool2d"] + ["fake_quantize"] * quantizers
    assert torch.equal(evaluate(graph, x), model(x))


@pytest.mark.parametrize(
    ("mask", "is_causal", "is_kept"),
    [
        (torch.ones(1, 1, 6, 6).bool(), False, False),
        (torch.zeros(6, 6), False, False),
        (torch.ones(6, 6).bool().tril(), True, False),
        (torch.full((6, 6), -torch.inf).triu(1), True, False),
        (torch.full((6, 6), -2.0).triu(1), False, True),
        (torch.ones(6, 6).bool().tril(1), False, True),
        (torch.arange(6)[None] == 0, False, True),
    ],
)
def test_a_constant_mask_is_dropped_or_becomes_the_causal_flag(mask, is_causal, is_kept):
    model, x = Function(lambda _, x: F.scaled_dot_product_attention(x, x, x, mask)), torch.randn(2, 2, 6, 8)
    graph = lowered(model, x)
    layer = next(graph.calls(aten.scaled_dot_product_attention.default))
    assert (layer.args[3] is not None, layer.args[5]) == (is_kept, is_causal)
    torch.testing.assert_close(evaluate(graph, x), model(x))


@pytest.mark.parametrize("widths", [(32, 32, 32), (64, 16, 16)])
def test_a_fused_projection_is_cut_along_its_heads(widths):
    def attend(self, x):
        parts = (part.unflatten(-1, (-1, 16)).transpose(1, 2) for part in self.qkv(x).split(widths, -1))
        return F.scaled_dot_product_attention(*parts, enable_gqa=True)

    model, x = Function(attend, qkv=nn.Linear(8, 96)), torch.randn(2, 5, 8)
    graph = lowered(model, x)
    assert [tuple(node.args[0].meta["val"].shape) for node in graph.calls(aten.slice.Tensor)] == [
        (2, 5, 6, 16)
    ] * 3
    torch.testing.assert_close(evaluate(graph, x), model(x))


@pytest.mark.parametrize("format", [None, Format(INT8, PER_ROW)], ids=["one float layer", "merged layers"])
def test_a_part_of_a_projection_may_be_cut_again(format):
    def attend(self, x):
        query, rest = (self.q(x), self.kv(x)) if format else self.qkv(x).split([32, 64], -1)
        parts = (part.unflatten(-1, (-1, 16)).transpose(1, 2) for part in (query, *rest.chunk(2, -1)))
        return F.scaled_dot_product_attention(*parts)

    q, kv = (packed(nn.Linear(64, outputs), Format(INT8, PER_ROW)) for outputs in (32, 64))
    model, x = Function(attend, q=q, kv=kv, qkv=nn.Linear(64, 96)), torch.randn(2, 5, 64)
    torch.testing.assert_close(evaluate(lowered(model, x), x), model(x))


@pytest.mark.parametrize(
    ("outputs", "shape"), [(32, (1, 32)), (32, (5, 1)), (32, ()), (33, (1, 33)), (33, (5, 1)), (33, ())]
)
def test_a_bias_that_broadcasts_survives_merging_and_padding(outputs, shape):
    a, b = (packed(nn.Linear(64, outputs), Format(INT8, PER_ROW)) for _ in range(2))
    model = Function(lambda s, x: F.linear(x, s.a.weight, s.c) * s.b(x), a=a, b=b, c=torch.randn(shape))
    x = torch.randn(5, 64)
    torch.testing.assert_close(evaluate(lowered(model, x), x), model(x))


def test_padding_is_no_part_of_a_layers_figures():
    a, b, c = (packed(nn.Linear(64, 3), Format(INT8, PER_ROW)) for _ in range(3))
    model = Function(lambda s, x: s.a(x) * s.b(x) + s.c(x.relu()), a=a, b=b, c=c)
    graph = lowered(model, torch.randn(5, 64))
    figures = [(one.module, one.multiply_adds, one.weight_bytes) for _, one in graph.decided]
    assert figures == [(name, 5 * 64 * 3, 3 * (64 + 4)) for name in "abc"]


def test_scales_for_each_column_are_not_stored_for_each_value():
    format = Format(INT8, (WHOLE, 1))
    a, b = (packed(nn.Linear(64, 64, bias=False), format) for _ in range(2))
    table, ids = packed(nn.Embedding(64, 64), format), torch.randint(64, (2, 5))
    model = Function(lambda s, ids: s.a(x := s.table(ids)) * s.b(x), a=a, b=b, table=table)
    graph = lowered(model, ids)
    assert sum(tensor.nbytes for tensor in graph.constants.values()) == 3 * 64 * (64 + 4)
    torch.testing.assert_close(evaluate(graph, ids), model(ids))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 6000)])
def test_int4_halves_keep_the_models_precision_for_inputs_of_one_sign(dtype, size):
    model = packed(nn.Linear(4096, 32, bias=False).to(dtype), Format(INT8, (1, 32))).eval()
    x = (torch.rand(4, 4096) * size).to(dtype)
    weight = model.weight_packed
    exact = x.double() @ (weight.codes().double() * weight.scale.double().repeat_interleave(32, 1)).T
    assert decibels(exact, evaluate(lowered(model, x), x)) >= decibels(exact, model(x))


def test_the_sum_that_a_rows_offset_multiplies_may_exceed_fp16():
    layer, x = nn.Linear(1024, 16, bias=False).half().eval(), torch.full((2, 1024), 100.0).half()
    codes, scale = torch.ones(16, 1024, dtype=torch.int8), torch.full((16, 1), 2.0**-10)
    attach_weight(layer, PackedWeight.from_codes(codes, scale, Format(INT8, PER_ROW), x.dtype, offset=scale))
    assert evaluate(lowered(layer, x), x).unique().tolist() == [200]


@pytest.mark.parametrize(
    ("format", "input_scale"),
    [
        (Format(INT4, (1, 128)), None),
        (Format(INT4, (1, 48)), None),
        (Format(INT4, PER_ROW), None),
        (Format(INT8, PER_ROW), None),
        (Format(INT8), None),
        (Format(INT8, PER_ROW), 256.0),
    ],
    ids=["groups", "odd groups", "int4 rows", "int8 rows", "one scale", "quantized input"],
)
def test_an_asymmetric_layer_overflows_only_where_the_model_does(format, input_scale):
    """A group's sum, the codes' part and the offsets' part are all above 65504, and the last two cancel."""
    layer = nn.Linear(384, 16, bias=False).half().eval()
    codes = torch.randint(3, 6, (16, 384), dtype=torch.int8)
    scale = torch.full(format.scale_shape(codes.shape), 2.0**-6)
    attach_weight(layer, PackedWeight.from_codes(codes, scale, format, torch.half, offset=-4 * scale))
    if input_scale:
        attach_input_quantizer(layer, InputQuantizer(Format(INT8), scale=torch.tensor(input_scale)))
    x = (torch.randint(64, 128, (4, 384)) * 256).half()
    exact = x.double() @ ((codes.double() - 4) / 64).T
    assert exact.abs().max() < 65504
    # Each part is rounded to 11 bits, and is about 100 times the result.
    assert decibels(exact, evaluate(lowered(layer, x, target="sm89"), x)) > 25
