"""Any shape, axis, block, zero point and sign of scale, against arithmetic written out here."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

from tests.helpers.recipes import CASES, source_output
from tests.helpers.support import Function, assert_verified, build, decibels, mlp, with_modelopt
from trt_quant.formats import FP8, INT4, INT8, WHOLE, Format, PackedWeight, attach_weight

FLOOR_DB = {torch.float32: 110, torch.float16: 55, torch.bfloat16: 37}
dtypes = st.sampled_from(list(FLOOR_DB))


@st.composite
def weights(draw, ranks):
    """A packed weight, and its values worked out block by block."""
    rank, dtype, element = draw(ranks), draw(dtypes), draw(st.sampled_from([INT8, INT4, FP8]))
    shape = [draw(st.integers(1, 40 if rank == 2 else 6)) for _ in range(rank)]
    block = tuple(draw(st.sampled_from([WHOLE, WHOLE, 1, 1, 2, 3, 16])) for _ in range(rank))
    extents = [size if extent == WHOLE else extent for size, extent in zip(shape, block, strict=True)]
    counts = [math.ceil(size / extent) for size, extent in zip(shape, extents, strict=True)]
    torch.manual_seed(draw(st.integers(0, 9)))
    codes = torch.randint(element.low, element.high + 1, shape).float()
    codes = codes.to(torch.float8_e4m3fn).float() if element == FP8 else codes
    signs = torch.tensor(draw(st.sampled_from([[1.0], [1.0, -1.0], [1.0, 1.0, 0.0, -1.0]])))
    scale = (torch.rand(counts) + 0.5) / element.high * signs[torch.randint(len(signs), counts)]
    zero_point = (
        torch.randint(-3, 4, counts) if element != FP8 and draw(st.booleans()) else torch.zeros(counts)
    )
    values = torch.empty(shape)
    for index in itertools.product(*map(range, counts)):
        region = tuple(
            slice(at * extent, (at + 1) * extent) for at, extent in zip(index, extents, strict=True)
        )
        values[region] = (codes[region] - zero_point[index]) * scale[index]
    return PackedWeight.from_codes(codes, scale, Format(element, block), dtype, zero_point=zero_point), values


def holding(weight, function):
    model = Function(function, weight=torch.empty(0))
    attach_weight(model, weight)
    return model


def assert_agrees(expected, actual):
    """Against the size of the terms, which are about 1, since a sum of them may cancel."""
    error = (expected.double() - actual.double()).square().mean().sqrt()
    assert error <= max(expected.double().square().mean().sqrt(), 1) * 10 ** (-FLOOR_DB[actual.dtype] / 20)


@pytest.mark.slow
@given(weights(st.integers(2, 5)))
@settings(max_examples=60)
def test_a_weight_of_any_form_has_its_values(case):
    weight, values = case
    x = torch.zeros(values.shape, dtype=weight.dtype)
    assert_agrees(values, weight())
    assert_agrees(values, build(holding(weight, lambda m, x: x + m.weight), x).simulate(x))


@pytest.mark.slow
@given(weights(st.just(2)), st.lists(st.integers(1, 3), min_size=1, max_size=4), st.booleans())
@settings(max_examples=60)
def test_a_matmul_with_any_weight(case, leading, is_linear):
    weight, values = case
    x = torch.randn(*leading, values.shape[is_linear]).to(weight.dtype)
    model = holding(weight, lambda m, x: F.linear(x, m.weight) if is_linear else x @ m.weight)
    compiled = build(model, x)
    (layer,) = compiled.report.layers
    # Which of the two depends on the kernel, which the tests of fusion pin.
    assert (layer.mode in ("weight_only", "emulated"), layer.weight_bytes > 0) == (True, True)
    assert_agrees(x.float() @ (values.T if is_linear else values), compiled.simulate(x))


@pytest.mark.slow
@given(weights(st.just(2)), st.booleans())
def test_an_embedding_with_any_weight(case, is_tied):
    weight, values = case
    ids = torch.randint(len(values), (2, 3))

    def forward(m, ids):
        rows = F.embedding(ids, m.weight)
        return rows, F.linear(torch.ones_like(rows), m.weight) if is_tied else None

    rows, sums = build(holding(weight, forward), ids).simulate(ids)
    assert_agrees(values[ids], rows)
    if is_tied:
        assert_agrees(values.sum(1).expand_as(sums), sums)


@pytest.mark.slow
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 255), st.sampled_from([255, 127]))
def test_any_zero_point_gives_a_native_matmul(leading, zero_point, high):
    zero_point = min(zero_point, high)
    weight = PackedWeight.quantize(torch.randn(16, 24), Format(INT8, (1, WHOLE)))
    model = holding(
        weight,
        lambda m, x: F.linear(torch.fake_quantize_per_tensor_affine(x, 0.03, zero_point, 0, high), m.weight),
    )
    x = torch.randn(*leading, 24) * 2
    compiled = build(model, x)
    assert [layer.mode for layer in compiled.report.layers] == ["native"]
    assert decibels(model(x), compiled.simulate(x)) > 90


@pytest.mark.slow
@given(
    st.sampled_from(["NVFP4_DEFAULT", "MXFP8_DEFAULT", "MXFP4_DEFAULT", "INT4_BLOCKWISE_WEIGHT_ONLY"]),
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
    st.integers(1, 150),
    st.integers(1, 40),
)
@settings(max_examples=16)
def test_sizes_that_no_block_divides(preset, leading, inputs, outputs):
    x = torch.randn(*leading, inputs)
    model = with_modelopt(mlp(inputs, outputs), preset, x)
    assert decibels(source_output(model, x), build(model, x).simulate(x)) > 100


BLOCK_CASES = [
    case
    for case in CASES
    if any(word in case.name.lower() for word in ("fp4", "mx", "int4", "intx", "block", "token", "dynamic"))
]


@pytest.mark.slow_except(
    "modelopt-FP8_PER_CHANNEL_PER_TOKEN",
    "modelopt-W4A16_NVFP4",
    "torchao-fp8-dynamic-tensor",
    "torchao-int4-weight-only",
    "torchao-mxfp4",
)
@pytest.mark.parametrize("case", [case for case in BLOCK_CASES if "pt2e" not in case.name], ids=str)
def test_two_dynamic_dimensions_after_a_reshape_that_infers_the_last(case):
    model = Function(lambda m, x: m.layer(x.reshape(x.shape[0], x.shape[1], -1)), layer=nn.Linear(128, 128))
    x = torch.randn(2, 5, 4, 32)
    model = case.quantize(model, x)
    compiled = build(model, x, dynamic_shapes=(({0: Dim("batch", max=8), 1: Dim("length", max=64)},),))
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    for shape in ((1, 1), (8, 33)):
        assert_verified(model, compiled, torch.randn(*shape, 4, 32))
