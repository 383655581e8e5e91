import logging
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig

import trt_quant
from tests.helpers.checkpoints import IDS
from tests.helpers.compiled_models import int8_weights
from tests.helpers.support import Function, decibels, mlp, with_modelopt, with_pt2e
from tests.helpers.torchao_recipes import configured
from trt_quant import TrtQuantError
from trt_quant.formats import NVFP4, PackedWeight

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")


@pytest.fixture
def reports(caplog):
    """Gives the reports of the engines that were built so far."""
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "trt_quant")
    yield lambda: [record.args[0] for record in caplog.records if record.name == "trt_quant"]
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    options = {"simulate": True, "target": "sm120", **options}
    return torch.compile(model, backend="trt_quant", dynamic=dynamic, options=options)


def formats(report):
    return [(layer.input_format, layer.weight_format) for layer in report.layers]


def test_it_is_registered_by_entry_point():
    assert "trt_quant" in torch.compiler.list_backends()


@pytest.mark.slow_except("weight-only")
@pytest.mark.parametrize(
    "quantize",
    [int8_weights, configured(Int8DynamicActivationInt8WeightConfig), lambda m: with_pt2e(m, "xnnpack", X)],
    ids=["weight-only", "dynamic", "pt2e"],
)
def test_it_builds_what_compile_builds(reports, quantize):
    model = quantize(mlp(32, 32, 8))
    result, direct = compiled(model)(X), trt_quant.compile(model, [X], target="sm120")
    (report,) = reports()
    assert (report.sources, report.targets) == (direct.report.sources, ["sm120"])
    assert formats(report) == formats(direct.report)
    assert [layer.mode for layer in report.layers] == [layer.mode for layer in direct.report.layers]
    torch.testing.assert_close(result, direct.simulate(X))


@pytest.mark.slow
def test_a_quantized_checkpoint(reports):
    model = trt_quant.from_pretrained(Path(__file__).parents[1] / "checkpoints/data/gptq-int4")
    result = compiled(model)(IDS % model.config.vocab_size, use_cache=False).logits
    assert any("int4" in weight for report in reports() for _, weight in formats(report))
    assert decibels(model(IDS % model.config.vocab_size).logits, result) > 50


def test_each_module_and_each_change_of_weights_gets_its_own_engine(reports):
    first, second = mlp(32, 8), mlp(32, 8)
    for model in (first, second, first):
        torch.testing.assert_close(compiled(model)(X), model(X))
    assert len(reports()) == 2
    first.load_state_dict(mlp(32, 8).state_dict())
    torch.testing.assert_close(compiled(first)(X), first(X))
    second[0].weight.data = torch.randn(8, 32)
    torch.testing.assert_close(compiled(second)(X), second(X))


def test_varying_shapes_share_an_engine_until_they_outgrow_it(reports):
    def forward(self, x):
        return self.norm(self.layer(x)).reshape(x.shape[0] * 2, -1)

    model = Function(forward, layer=int8_weights(nn.Linear(32, 8)), norm=nn.BatchNorm1d(8))
    run = compiled(model, dynamic=True)
    for rows, engines in ((3, 1), (2, 1), (24, 1), (25, 2), (5, 2)):
        x = torch.randn(rows, 32)
        torch.testing.assert_close(run(x), model(x))
        assert len(reports()) == engines


def test_numbers_that_vary_and_graph_breaks(reports):
    def forward(self, x, gain, shift):
        hidden = self.layer(x) * gain
        return (hidden.sin() if hidden.sum() > 0 else hidden.cos()) + shift

    model = Function(forward, layer=nn.Linear(32, 8))
    run = compiled(model)
    for gain, shift in ((1.5, 1), (-2.5, 2), (0.25, 3)):
        torch.testing.assert_close(run(X, gain, shift), model(X, gain, shift))


def test_a_graph_break_between_a_packed_weight_and_its_layer_is_refused(reports):
    def forward(self, x):
        weight = self.packed()
        torch._dynamo.graph_break()
        return x @ weight.T

    model = Function(forward, packed=PackedWeight.quantize(torch.randn(8, 32), NVFP4))
    with pytest.raises(TrtQuantError, match=r"would run in float.*trt_quant\.compile"):
        compiled(model)(X)


def test_modelopt_is_sent_to_compile(reports):
    model = with_modelopt(mlp(32, 8), "INT8_DEFAULT", X)
    with pytest.raises(TrtQuantError, match=r"Dynamo can't trace ModelOpt.*trt_quant\.compile"):
        compiled(model)(X)
    assert reports() == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_never_simulates_or_runs_eagerly_unasked(reports):
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(TrtQuantError, match="'simulate': True"),
    ):
        torch.compile(mlp(32, 8), backend="trt_quant")(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimisation_level": 1}, "Did you mean 'optimization_level'"),
        ({"simulate": "no"}, "True or False"),
        ({"dynamic_shapes": None}, "mark_dynamic"),
    ],
)
def test_bad_options(reports, options, message):
    with pytest.raises(TrtQuantError, match=message):
        compiled(mlp(32, 8), **options)(X)
