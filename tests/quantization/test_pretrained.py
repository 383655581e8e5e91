"""Run with -s to see the figures of docs/autoquant.md."""

import pytest
import torch

import trt_quant
from benchmarks.quality import measure
from tests.helpers import pretrained
from tests.helpers.support import decibels
from trt_quant.quantization.legacy import quantize_uniformly

pytestmark = pytest.mark.slow


@torch.no_grad()
def worst_decibels(model, quantized, batch):
    pairs = zip(model(**batch).values(), quantized(**batch).values(), strict=True)
    return min(decibels(*pair) for pair in pairs if isinstance(pair[0], torch.Tensor))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("name", "budget"), [("minilm", 20), ("minilm", 28), ("distilgpt2", 25)])
def test_the_budget_holds_on_unseen_text_and_no_uniform_plan_is_smaller(name, budget):
    model = pretrained.load(name)
    seen, unseen = (pretrained.inputs(name, pretrained.SENTENCES[start::2]) for start in (0, 1))

    def figures_of(label, quantized):
        figures = [worst_decibels(model, quantized, batch) for batch in (seen, unseen)]
        size = None
        if figures[0] >= budget:
            size = trt_quant.compile(quantized, kwarg_inputs=unseen, target="sm120").report.plan_bytes
        print(f"{name}, {label}: {figures[0]:.1f} dB seen, {figures[1]:.1f} dB unseen, plan of {size} bytes")
        return size, figures[1]

    size, on_unseen = figures_of(
        f"{budget} dB", trt_quant.autoquant(model, [seen], min_sqnr_db=budget, target="sm120")
    )
    assert on_unseen >= budget - 2
    uniform = [figures_of(one, quantize_uniformly(model, one))[0] for one in ("int8", "fp8", "int4", "nvfp4")]
    assert size <= min(filter(None, uniform))


def test_w8a8_keeps_a_sentence_encoders_embeddings():
    assert measure("minilm-w8a8", tokens=1024)[0].cosine > 0.995


@pytest.mark.exhaustive
def test_w8a8_keeps_a_language_model_with_outliers():
    """One static scale for each activation gives a KL of 0.75."""
    assert measure("w8a8", tokens=1024)[0].kl < 0.02
