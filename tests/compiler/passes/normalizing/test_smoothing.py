"""Smoothing scales reach the engine as one product on the input, which costs no launch."""

import copy

import pytest
import torch

from tests.helpers.language_models import IDS, causal
from tests.helpers.support import assert_verified, build, modes
from trt_quant import quantize
from trt_quant.formats.state import QuantizationState


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "recipe"), [("opt", "int4"), ("gpt2", "w8a8")])
def test_smoothing_scales_add_no_kernel(architecture, recipe):
    model = causal(architecture, num_hidden_layers=1, use_cache=False).half()
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight[::16] += 12
    small = quantize(model, recipe, [IDS.repeat(1, 4)], target="sm120")
    without = copy.deepcopy(small)
    smoothed = [one for one in QuantizationState.of(without).inputs.values() if one.pre_scale is not None]
    for quantizer in smoothed:
        quantizer.pre_scale = None
    compiled, plain = build(small, IDS), build(without, IDS)
    assert len(smoothed) >= 2
    assert modes(compiled) == modes(plain)
    assert [kernel.kind for kernel in compiled.report.kernels] == [one.kind for one in plain.report.kernels]
    assert_verified(model, compiled, IDS)
