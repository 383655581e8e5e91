"""Pretrained models from each source: one engine, and every layer agrees."""

import copy
import functools
import re

import pytest
import torch
from torch import nn
from torchao import quantization as ao

from tests.helpers import pretrained
from tests.helpers.support import assert_verified, build, decibels, with_modelopt, with_pt2e
from trt_quant.errors import MissingFormatError

pytestmark = pytest.mark.slow
load = functools.cache(pretrained.load)


def _modelopt(preset):
    return lambda model, inputs: with_modelopt(model, preset, **inputs)


def _torchao(model, inputs):
    model = copy.deepcopy(model)
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    convolutions = ao.IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=ao.PerAxis(0))
    ao.quantize_(model, convolutions, lambda module, _: isinstance(module, nn.Conv2d | nn.Embedding))
    return model


RECIPES = {
    "float": lambda model, inputs: model,
    "int8": _modelopt("INT8_DEFAULT"),
    "int8-weight-only": _modelopt("INT8_WEIGHT_ONLY"),
    "fp8": _modelopt("FP8_DEFAULT"),
    "torchao": _torchao,
    "pt2e": lambda model, inputs: with_pt2e(model, "x86", kwargs=inputs),
}
CASES = [
    (name, recipe)
    for name in ("resnet18", "minilm", "distilgpt2")
    for recipe in RECIPES
    if name != "distilgpt2" or recipe not in ("torchao", "pt2e")
]


def _compiled(name, recipe, target):
    inputs = pretrained.inputs(name)
    model = RECIPES[recipe](load(name), inputs)
    return model, build(model, kwarg_inputs=inputs, target=target), inputs


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_one_engine_that_verifies(name, recipe):
    model, compiled, inputs = _compiled(name, recipe, "sm120")
    report = compiled.report
    assert (len(compiled.engines), report.fallbacks) == (1, [])
    verification = assert_verified(model, compiled, **inputs)
    assert len(verification.layers) == len(report.layers)
    if recipe != "float":
        # GPT-2's output layer, which no preset quantizes, is nearly half of its work.
        assert report.shares["float"] < (0.5 if name == "distilgpt2" else 0.05)
        # Besides the weights, a plan holds its kernels' source, and for so few tokens each bias once a token.
        source = sum(map(len, re.findall(rb"(?<![\t-~])[\t-~]{20000,}", compiled.engines[0].plan)))
        biases = sum(bias.nbytes for path, bias in load(name).named_parameters() if path.endswith("bias"))
        tokens = inputs["input_ids"].numel() if "input_ids" in inputs else 0
        assert report.plan_bytes - source - tokens * biases < 1.05 * report.weight_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_the_engine_is_as_close_to_the_model_as_the_simulator_is(name, recipe):
    try:
        model, compiled, inputs = _compiled(name, recipe, None)
    except MissingFormatError as error:
        pytest.skip(str(error))
    expected, simulated, result = (
        torch.utils._pytree.tree_leaves(run(**inputs))[0] for run in (model, compiled.simulate, compiled)
    )
    # TF32 and flipped roundings both cost something, but a wrong layer costs all of it.
    assert decibels(expected, result) >= min(decibels(expected, simulated), 46) - 6
