"""Searched scales and GPTQ, against slow textbook versions."""

import sys

import pytest
import torch
from torch import nn

from tests.helpers.packing import with_packed_weights
from tests.helpers.support import decibels, mlp
from trt_quant import quantize
from trt_quant.formats import INT4, Format
from trt_quant.quantization.gptq import Gptq


def correlated(rows, mixing):
    return torch.randn(rows, len(mixing)) @ mixing + 0.1 * torch.randn(rows, mixing.shape[1])


def test_searched_scales_come_close_to_the_best_of_a_fine_grid():
    layer = nn.Linear(128, 16)
    blocks = layer.weight.data.normal_().view(16, 2, 64)
    steps = blocks.abs().amax(-1, keepdim=True) / torch.linspace(5, 14, 400)[:, None, None, None]
    least = ((blocks / steps).round().clamp(-8, 7) * steps - blocks).square().sum(-1).amin(0).sum()
    small = quantize(layer, "int4")
    assert (small.weight - layer.weight).square().sum() < 1.02 * least
    assert (small.weight_packed.scale.dtype, bool((small.weight_packed.scale > 0).all())) == (
        torch.float16,
        True,
    )


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-7, 1, 1e6])
def test_searched_scales_beat_plain_ones_at_any_magnitude(name, size):
    layer = nn.Linear(128, 32)
    layer.weight.data.normal_(std=size)[0] = 0
    searched, plain = (
        decibels(layer.weight, how(layer, name).weight) for how in (quantize, with_packed_weights)
    )
    assert searched > plain + 0.3


def test_gptq_gives_the_codes_of_the_papers_update_rule():
    x, weight = correlated(5000, torch.randn(20, 80)).double(), torch.randn(6, 80).double()
    gram, step = x.t() @ x, 0.4
    codes = Gptq(gram, len(x)).codes(weight, torch.full_like(weight, step), Format(INT4))
    size = gram.diagonal() + 1e-3 * gram.diagonal().median()
    inverse = (gram + torch.diag(1.01 * size - gram.diagonal())).inverse()
    for column in size.argsort(descending=True):
        expected = (weight[:, column] / step).round().clamp(-8, 7)
        assert torch.equal(codes[:, column], expected)
        weight = weight - torch.outer(
            weight[:, column] - expected * step, inverse[column] / inverse[column, column]
        )
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]


def test_gptq_on_diagonal_blocks_is_gptq_on_each():
    x, weight = correlated(500, torch.randn(20, 79)), torch.randn(6, 79)
    grams, steps = [part.t() @ part for part in x.split(40, 1)], torch.full_like(weight, 0.4)
    stacked = torch.cat([grams[0], nn.functional.pad(grams[1], (0, 1))])
    parts = zip(grams, weight.split(40, 1), steps.split(40, 1), strict=True)
    expected = torch.cat([Gptq(gram, 500).codes(*operands, Format(INT4)) for gram, *operands in parts], 1)
    assert torch.equal(Gptq(stacked, 500).codes(weight, steps, Format(INT4)), expected)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "fp8"])
def test_data_helps_on_other_data_of_its_kind(name):
    layer, mixing = nn.Linear(128, 64), torch.randn(24, 128)
    seen, unseen = correlated(1024, mixing), correlated(256, mixing)
    calibrated, plain = (
        decibels(layer(unseen), quantize(layer, name, data)(unseen)) for data in ([seen], None)
    )
    assert calibrated > plain + 4


@pytest.mark.parametrize("rows", [1, 20])
def test_a_few_rows_with_silent_channels_do_little_harm(rows):
    layer, seen, unseen = nn.Linear(128, 64), torch.randn(rows, 128), torch.randn(256, 128)
    seen[:, :8] = 0
    calibrated, plain = (
        decibels(layer(unseen), quantize(layer, "int4", data)(unseen)) for data in ([seen], None)
    )
    assert calibrated > plain - 1


@pytest.mark.parametrize("family", ["int8", "fp8", "int4", "nvfp4"])
def test_the_codes_do_not_depend_on_torchao(family, monkeypatch):
    model, data = mlp(64, 128).half(), [torch.randn(64, 64).half()]
    with_it = quantize(model, family, data)
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert torch.equal(quantize(model, family, data)[0].weight, with_it[0].weight)
