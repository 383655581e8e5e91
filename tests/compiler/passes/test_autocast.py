"""`enabled_precisions` and `enable_autocast` compute an FP32 model in 16 bits."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import trt_quant
from tests.helpers.lowering import evaluate, lowered
from tests.helpers.recipes import CASES
from tests.helpers.support import Function, assert_verified, build, decibels, mlp, modes, with_modelopt
from trt_quant import TrtQuantWarning
from trt_quant.ir.graph import fake_of
from trt_quant.ir.marks import marks
from trt_quant.upstream import torch_tensorrt

HALF = {"enabled_precisions": {torch.float16}}
X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def layer_types(model, *inputs, **settings):
    graph = lowered(model, *inputs, **settings)
    return [fake_of(node).dtype for node in graph.calls() if marks(node).decisions]


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"enabled_precisions": {torch.float32, torch.float16, torch.int8}}, torch.float16),
        ({"enabled_precisions": [torch_tensorrt.dtype.bf16]}, torch.bfloat16),
        ({"enabled_precisions": "fp32,fp16"}, torch.float16),
        ({"enabled_precisions": {torch.float32, torch_tensorrt.dtype.f8}}, torch.float32),
        ({"enable_autocast": True}, torch.float16),
        ({"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16}, torch.bfloat16),
    ],
)
def test_each_way_to_name_the_type(settings, dtype):
    assert layer_types(mlp(256, 8), X, **settings) == [dtype]


@pytest.mark.slow_except("modelopt-FP8_DEFAULT")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_source_keeps_its_mode_and_verifies(case, tmp_path):
    model = case.quantize(mlp(256, 256, 256), X)
    compiled = build(model, X, **HALF)
    assert modes(compiled) == [case.mode] * 2
    assert any(tensor.dtype == "float16" for tensor in compiled.engines[0].network.tensors.values())
    assert compiled.simulate(X).dtype == torch.float32
    compiled.save(tmp_path / "model.trtq", simulator=True)
    assert_verified(model, trt_quant.load(tmp_path / "model.trtq"), X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trt_quant.TrtQuantWarning")
@pytest.mark.parametrize(
    ("name", "changes", "preset"),
    [
        ("google/vit-base-patch16-224", {"num_hidden_layers": 1}, "INT8_SMOOTHQUANT"),
        ("sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": 2}, "INT8_DEFAULT"),
        ("microsoft/resnet-50", {"depths": [1, 1, 1, 1]}, "FP8_DEFAULT"),
    ],
)
def test_it_moves_about_the_bytes_of_a_model_cast_by_hand(name, changes, preset):
    model = transformers.AutoModel.from_pretrained(name, **changes).eval()
    x = torch.randint(1000, 9000, (4, 128)) if "MiniLM" in name else torch.randn(2, 3, 224, 224)
    model = with_modelopt(model, preset, x)
    compiled = build(model, x, **HALF)
    assert_verified(model, compiled, x)
    by_hand = build(model.half(), x.half() if x.is_floating_point() else x)
    assert compiled.report.cost.bytes_moved <= 1.1 * by_hand.report.cost.bytes_moved


def timesteps(self, x):
    angles = (x[:, :1].abs() * 900) * torch.logspace(0, -4, 256)
    return self.last(angles.sin())


def rotary(self, x):
    angles = torch.arange(4001.0, 4065.0)[:, None].add(0 * x[:, :1]) @ torch.logspace(0, -4, 256)[None]
    return self.first(x) * angles.cos()


def rms_norm(self, x):
    large = self.first(x) * 2000
    return self.last(large * torch.rsqrt(large.pow(2).mean(-1, keepdim=True) + 1e-6))


def masked_rows(self, x):
    mask = (x[:, :1] > 0) * torch.finfo(torch.float32).min
    return self.last((self.first(x) + mask).softmax(-1) * 100)


def masked_attention(self, x):
    heads = (4 * self.first(x)).reshape(1, 64, 4, 64).transpose(1, 2)
    mask = ((x[:, :1] > 0) | (x[:, 1] > 0)) * torch.finfo(torch.float32).min
    return F.scaled_dot_product_attention(heads, heads.flip(-1), heads, mask)


def hidden(x):
    return (x > 0) * -1e9


HAZARDS = {
    "timesteps": timesteps,
    "rotary": rotary,
    "rms-norm": rms_norm,
    "masked-rows": masked_rows,
    "masked-attention": masked_attention,
    "large-constant": lambda self, x: self.last((self.first(x) * 1e7).relu() / 1e7),
    "large-integer": lambda self, x: self.last((self.first(x) * 10**6).relu() / 10**6),
    "small-constant": lambda self, x: self.last((self.first(x) * 1e-9).relu() * 1e9),
    "epsilon": lambda self, x: self.last(F.normalize(self.first(x) * (x[:, :1] > 0))),
    "long-sum": lambda self, x: (self.first(x) + 1000).sum(1) / 256,
    "large-result": lambda self, x: self.first(x).masked_fill(x > 0, -1e9),
    "scaled-after-masking": lambda self, x: ((self.first(x) + hidden(x[:, :1])) / 8).softmax(-1),
    "shifted-softmax": lambda self, x: ((z := self.first(x) + hidden(x[:, :1])) - z.amax(1, True)).softmax(1),
    "entropy": lambda self, x: ((z := (self.first(x) + hidden(x)).log_softmax(-1)) * z.exp()).sum(-1),
    "log-of-softmax": lambda self, x: (8 * self.first(x)).softmax(-1).log(),
    "log-of-complement": lambda self, x: (1 - (4 * self.first(x)).sigmoid()).log(),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_what_needs_the_range_or_the_bits_of_fp32_keeps_them(name):
    model = Function(HAZARDS[name], first=nn.Linear(256, 256), last=nn.Linear(256, 256))
    graph = lowered(model, X, **HALF)
    assert torch.float16 in [fake_of(node).dtype for node in graph.calls() if marks(node).decisions]
    assert decibels(model(X), evaluate(graph, X)) > 45


def test_what_only_passes_to_the_output_is_not_rounded():
    def forward(self, x):
        scores = self.layer(x)
        best, index = scores.max(-1, keepdim=True)
        return torch.cat([best, (index + 5000).float(), x[:, :1] * 1e5], -1)

    model = Function(forward, layer=nn.Linear(256, 2))
    assert torch.equal(evaluate(lowered(model, X, **HALF), X)[:, 1:], model(X)[:, 1:])


def test_a_written_out_gelu_stays_in_16_bits():
    model = nn.Sequential(nn.Linear(256, 256), transformers.activations.NewGELUActivation(), mlp(256, 8))
    graph = lowered(model, X * 50, **HALF)
    assert [fake_of(node).dtype for node in graph.calls(torch.ops.aten.tanh.default)] == [torch.float16]
    assert decibels(model(X * 50), evaluate(graph, X * 50)) > 45


@pytest.mark.parametrize("factor", [1e6, 1e-8])
def test_layers_around_a_quantizer_of_extreme_values_stay_fp32(factor):
    model = mlp(256, 256, 256, 256, 256)
    with torch.no_grad():
        model[2].weight *= factor
        model[2].bias *= factor
        model[4].weight /= factor
    model = with_modelopt(model, "FP8_DEFAULT", X)
    compiled = build(model, X, **HALF)
    assert decibels(model(X), compiled.simulate(X)) > 25
    assert_verified(model, compiled, X)


def test_exclusions():
    model, full, half = mlp(256, 8, 8, 8), torch.float32, torch.float16
    assert layer_types(model, X, **HALF, autocast_excluded_nodes={"^2$"}) == [half, full, half]
    assert layer_types(model, X, **HALF, autocast_excluded_ops={torch.ops.aten.linear}) == [full] * 3
    model._keep_in_fp32_modules = ["0"]
    with pytest.warns(TrtQuantWarning, match="'haed', which matches no module"):
        assert layer_types(model, X, **HALF, autocast_excluded_nodes={"haed"}) == [full, half, half]


def test_a_16_bit_model_is_left_as_it_is():
    assert layer_types(mlp(256, 8, dtype=torch.bfloat16), X.bfloat16(), **HALF) == [torch.bfloat16]


def test_the_cache_tells_the_types_apart(tmp_path):
    model, cache = (
        mlp(256, 8),
        {"cache_built_engines": True, "reuse_cached_engines": True, "engine_cache_dir": tmp_path},
    )
    program = torch.export.export(model, (X,))
    full, half, again = (build(program, X, **cache, **settings) for settings in ({}, HALF, HALF))
    assert ["cache" in one.report.seconds for one in (full, half, again)] == [False, False, True]
    assert_verified(program, again, X)


def test_verify_still_finds_another_weight():
    model = with_modelopt(mlp(256, 256, 256), "INT8_DEFAULT", X)
    other = copy.deepcopy(model)
    other[2].weight.data *= 0.99
    assert not trt_quant.verify(other, build(model, X, **HALF), [X]).passed


@pytest.mark.slow
def test_the_back_end():
    model, options = mlp(256, 8), {"simulate": True, "target": "sm120", **HALF}
    torch.compiler.reset()
    result = torch.compile(model, backend="trt_quant", options=options)(X)
    assert result.dtype == torch.float32
    assert 55 < decibels(model(X), result) < 90
