"""`quantize` within a budget."""

import pytest
import torch
from torch import nn

from tests.helpers.checkpoints import tiny
from tests.helpers.language_models import causal, tokenizer
from tests.helpers.pretrained import SENTENCES
from tests.helpers.support import Function, build, decibels, mlp
from tests.quantization.test_quantize import families
from trt_quant import TrtQuantError, TrtQuantWarning, evaluate, quantize
from trt_quant.api.quantizing import quantize_by
from trt_quant.quantization.recipe import Recipe


def branches(*gains, width=128):
    """Parallel layers with inputs of their own, each as important to the output as its gain."""
    layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in gains)
    return Function(
        lambda self, x: sum(gain * layer(x + 0) for gain, layer in zip(gains, self.layers, strict=True)),
        layers=layers,
    )


def test_the_layers_that_matter_most_stay_wider():
    """With no trial builds, as for a decoding step. They would keep layers this small in float."""
    model, x = branches(1000, 30, 1).half(), torch.randn(8, 1, 128).half()
    small = quantize_by(model, Recipe("auto", list(x), min_sqnr_db=60, decoding=True), "sm89")
    assert families(small) == {"layers.1": "int8", "layers.2": "int4"}
    assert decibels(model(x), small(x)) >= 60


def test_auto_leaves_layers_float_whose_formats_would_add_a_launch():
    model, x = branches(1, 1, 1).half(), torch.randn(1, 128).half()
    plain, packed = (build(one, x, target="sm89").report.cost for one in (model, quantize(model, "int8")))
    assert packed.launches > plain.launches
    with pytest.warns(TrtQuantWarning, match="no layer should be faster"):
        assert families(quantize(model, "auto", [x], target="sm89", min_sqnr_db=35)) == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")
@pytest.mark.parametrize(
    ("rows", "widths", "winner"),
    [(1, (1024, 4096), "int4"), (512, (2048, 3072), "int8"), (512, (1024, 1024), "float16")],
)
def test_auto_picks_what_the_engines_own_estimate_prefers(rows, widths, winner):
    model, x = nn.Linear(*widths).half(), torch.randn(rows, widths[0]).half()
    chosen = build(quantize(model, "auto", [x], target="sm86", min_sqnr_db=10), x, target="sm86").report
    others = [model, quantize(model, "int4"), quantize(model, "w8a8", [x], target="sm86")]
    assert chosen.layers[0].weight_format.split()[0] == winner
    assert chosen.cost.estimated_ms <= min(
        build(one, x, target="sm86").report.cost.estimated_ms for one in others
    )


@pytest.mark.parametrize("has_data", [True, False])
def test_a_named_recipe_gives_way_only_where_the_metric_needs_it(has_data):
    model, x = (
        Function(lambda self, x: (self.a(x), self.b(-x)), a=mlp(128, 128), b=mlp(128, 128)),
        torch.randn(64, 128),
    )
    wanted = model(x)[1]
    for score, expected in [(10, "int4"), (40, "int8")]:
        small = quantize(
            model,
            "int4",
            [x] if has_data else None,
            target="sm89",
            metric=lambda m: decibels(wanted, m(x)[1]),
            min_score=score,
        )
        assert families(small) == {"a.0": "int4", "b.0": expected}


def test_a_layer_that_stays_float_gets_no_factor():
    model, x = (
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
        torch.randn(256, 64),
    )
    model[0].weight.data[:2] *= 50
    model[1].weight.data[:, :2] /= 50
    wanted = model[:2](x)
    with pytest.warns(TrtQuantWarning, match="stays FP32.* its score is below min_score"):
        small = quantize(
            model, "w8a8", [x], target="sm89", metric=lambda m: decibels(wanted, m[:2](x)), min_score=100
        )
    assert families(small) == {"3": "int8"}
    torch.testing.assert_close(small[:2].state_dict(), model[:2].state_dict(), rtol=0, atol=0)


def test_auto_keeps_its_budget_on_the_given_text():
    model, texts = causal(num_hidden_layers=1), SENTENCES[:2]
    small = quantize(model, "auto", texts, target="sm120", min_sqnr_db=25, tokenizer=tokenizer())
    assert families(small)
    assert evaluate(small, model, texts, tokenizer=tokenizer()).sqnr_db >= 25


def test_auto_says_when_it_has_only_random_inputs_and_then_leaves_activations_alone():
    with pytest.warns(TrtQuantWarning, match="random inputs"):
        small = quantize(tiny("vit"), "auto", target="sm89")
    assert families(small)
    assert small.dtype == torch.float32
    assert not any(hasattr(module, "input_quantizer") for module in small.modules())


def test_auto_says_when_nothing_would_be_faster():
    with pytest.warns(TrtQuantWarning, match="no layer should be faster"):
        small = quantize(nn.Conv2d(32, 32, 1), "auto", [torch.randn(1, 32, 8, 8)], target="sm89")
    assert (families(small), small.weight.dtype) == ({}, torch.float16)


def test_an_unreachable_budget_names_the_best_figure():
    model, x = nn.Sequential(nn.Linear(128, 128, bias=False)), torch.randn(2, 128)
    with pytest.raises(
        TrtQuantError, match=r"90\.0 dB is out of reach: the best figure is [45]\d\.\d dB, with only 0"
    ):
        quantize(model, "auto", [x], target="sm89", min_sqnr_db=90)
    with pytest.raises(TrtQuantError, match=r"a score of 0\.5, which is the float model's"):
        quantize(model, "w8a8", [x], target="sm89", metric=lambda _: 0.5, min_score=0.9)
