"""Run with -s to see the figures of docs/quantizing.md."""

import functools

import pytest
import torch

import trt_quant
from benchmarks.quality import measure
from tests.helpers import pretrained
from tests.helpers.support import decibels
from tests.quantization.test_autoquant import uniformly

pytestmark = pytest.mark.slow

CASES = [("minilm", 20), ("minilm", 28), ("distilgpt2", 25)]


@functools.cache
def halves(name):
    return [pretrained.inputs(name, pretrained.SENTENCES[start::2]) for start in (0, 1)]


@torch.no_grad()
def worst_decibels(model, quantized, batch):
    pairs = zip(model(**batch).values(), quantized(**batch).values(), strict=True)
    # A budget is for the real tokens.
    real = batch["attention_mask"].bool()
    tensors = (pair for pair in pairs if isinstance(pair[0], torch.Tensor))
    return min(decibels(*(one[real] if one.dim() == 3 else one for one in pair)) for pair in tensors)


def figures_of(name, label, quantized):
    """The SQNR on the searched text and on other text."""
    figures = [worst_decibels(pretrained.load(name), quantized, batch) for batch in halves(name)]
    print(f"{name}, {label}: {figures[0]:.1f} dB seen, {figures[1]:.1f} dB unseen")
    return figures


def plan_bytes(name, label, quantized):
    size = trt_quant.compile(quantized, kwarg_inputs=halves(name)[1], target="sm120").report.plan_bytes
    print(f"{name}, {label}: plan of {size} bytes")
    return size


@functools.cache
def uniform_plan(name, format):
    """Its SQNR and its size, which is None where it meets no budget of these tests."""
    quantized = uniformly(pretrained.load(name), format)
    seen = figures_of(name, format, quantized)[0]
    least = min(budget for model, budget in CASES if model == name)
    return seen, plan_bytes(name, format, quantized) if seen >= least else None


@pytest.mark.parametrize(("name", "budget"), CASES)
def test_the_budget_holds_on_unseen_text_and_no_uniform_plan_is_smaller(name, budget):
    quantized = trt_quant.autoquant(
        pretrained.load(name), halves(name)[:1], min_sqnr_db=budget, target="sm120"
    )
    seen, unseen = figures_of(name, f"{budget} dB", quantized)
    assert seen >= budget
    assert unseen >= budget - 2
    uniform = [uniform_plan(name, format) for format in ("int8", "fp8", "int4/128", "nvfp4")]
    assert plan_bytes(name, f"{budget} dB", quantized) <= min(size for db, size in uniform if db >= budget)


def test_w8a8_keeps_a_sentence_encoders_embeddings():
    assert measure("minilm-w8a8", tokens=1024)[0].cosine > 0.995


def test_w8a8_keeps_a_language_model_with_outliers():
    """One static scale for each activation gives a KL of 0.75."""
    assert measure("w8a8", tokens=1024)[0].kl < 0.02


def test_int4_keeps_a_language_model_without_data():
    """As in the README's example. Rounding to nearest gives a KL of about 0.55."""
    assert measure("int4-no-data", tokens=1024)[0].kl < 0.28
