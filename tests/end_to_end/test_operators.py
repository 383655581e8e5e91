"""Ordinary operators: those that we prepare for the converters, and those that stay in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import trt_quant
from tests.helpers.support import Function, assert_simulates, assert_verified, build, modes, with_modelopt

attention = F.scaled_dot_product_attention


def in_place_through_a_view(x):
    y = x * 2
    y[:, 1:3].add_(1)
    y[0] = 7
    return y


def without_grad_or_autocast(x):
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return x.cos()


IN_THE_ENGINE = {
    "in-place": lambda x: F.relu(x + 1, inplace=True).mul_(3),
    "in-place-through-a-view": in_place_through_a_view,
    "regions": without_grad_or_autocast,
    "negative-slice": lambda x: x[:, :, : -x.shape[0]],
    "chunks": lambda x: [part * index for index, part in enumerate(x.chunk(3, 3))],
    "unbind": lambda x: sum(x.unbind(1)),
    "einsum": lambda x: torch.einsum("bhid,bhjd->bhij", x, x),
    "norms": lambda x: F.rms_norm(F.group_norm(F.layer_norm(x, [8]), 2), [8]),
    "activations": lambda x: F.silu(x) + F.gelu(x, approximate="tanh") + F.hardswish(x) + F.mish(x),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    "log-softmax-of-far-values": lambda x: (x * 100).log_softmax(-1),
    "softplus-threshold": lambda x: F.softplus(x, 2, 1),
    "integers-beside-floats": lambda x: (x.long() == 0.5, x.long() >= 0.5, x.long().clamp(min=0.5)),
    "slice-from-before-the-start": lambda x: x[..., -10:],
    "repeat-by-batch": lambda x: x[0, 0].repeat(x.shape[0], 2, 1),
    "squeeze-all": lambda x: x[:, :1].squeeze(),
    "resize-uneven": lambda x: [
        F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "masks": lambda x: x.masked_fill((x > 0) & (x < 1) | (x < -1), 5.0).tril(),
    "resize": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "max-pool-ceil": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average-pool-idle-ceil": lambda x: F.avg_pool2d(x[:, :, 1:], 2, 2, 0, True, False),
    "sum-in-a-wider-type": lambda x: (x.abs() * 4000).half().sum((1, 2, 3), dtype=torch.float32),
    "max-pool-1d": lambda x: F.max_pool1d(x[:, 0], 2),
    "adaptive-pool-uneven": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "adaptive-pool-1d": lambda x: F.adaptive_avg_pool1d(x[:, 0], 3),
    "attention": lambda x: attention(x, x.flip(2), x, scale=0.3),
    "attention-causal-short-query": lambda x: attention(x[:, :, :3], x, x, is_causal=True),
    "attention-grouped": lambda x: attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "attention-empty-rows": lambda x: attention(x, x, x, x[:, :1, :, :7] > 1),
    "attention-3d-empty-rows": lambda x: attention(x[:, 0], x[:, 1], x[:, 2], x[:, 3, :, :7] > 1),
    "attention-infinite-rows": lambda x: attention(
        x, x, x, torch.where(x[:, :1, :, :7] > 1, 0.0, -torch.inf)
    ),
    "scalars": lambda x: x * (x.abs().max().clamp(min=0.1) / 3 + x.amin().where(x.sum() == 0, 2.0) * 2),
    "larger-size": lambda x: x[:, :, : torch.sym_max(x.shape[0], 3)],
    "attention-row-mask": lambda x: attention(x, x, x, x[:, :1, :1, :7]),
    "attention-3d": lambda x: attention(x[:, 0], x[:, 1], x[:, 2, :, :4]),
    "casts": lambda x: (x.half() * 2, x.long() + 1, x.bool() & (x > 1)),
    "gather": lambda x: x.gather(3, x.argmax(3, keepdim=True)),
    "indices": lambda x: (x.argmax(-1), x.topk(2).values, x.cumsum(2)),
    "dilated-pool": lambda x: F.max_pool2d(x + 1, 2, dilation=2) + 1,
}
IN_PYTORCH = {
    "no-converter": lambda x: torch.lgamma(x.abs() + 1) * 2,
    "data-dependent": lambda x: (x * 2)[x > 0].sum() + x,
    "complex": lambda x: torch.fft.rfft(x + 1).abs() + 1,
    "double": lambda x: ((x + 1).double().cumsum(0) / 3).float() + 1,
    "condition": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2,
}
SPECS = {
    "static": trt_quant.Input((2, 4, 7, 8)),
    "dynamic": trt_quant.Input(min_shape=(1, 4, 7, 8), opt_shape=(2, 4, 7, 8), max_shape=(5, 4, 7, 8)),
}


@pytest.mark.parametrize("spec", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", IN_THE_ENGINE | IN_PYTORCH)
def test_it_computes_what_pytorch_computes(name, spec):
    function = (IN_THE_ENGINE | IN_PYTORCH)[name]
    model = Function(lambda m, x: function(x))
    compiled = build(model, SPECS[spec])
    assert_simulates(model, compiled, torch.randn(SPECS[spec].max_shape))
    assert bool(compiled.report.fallbacks) == (name in IN_PYTORCH)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        lambda: nn.LSTM(16, 8, batch_first=True),
        lambda: nn.GRU(16, 8),
    ],
    ids=["transformer", "lstm", "gru"],
)
def test_torchs_own_modules(make):
    model, x = make().eval(), torch.randn(2, 3, 16)
    compiled = build(model, x)
    assert compiled.report.fallbacks == []
    assert_simulates(model, compiled, x)
    assert_verified(model, compiled, x)


def test_a_model_that_writes_into_its_input():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    with pytest.warns(trt_quant.TrtQuantWarning, match="changes its input"):
        compiled = build(model, x)
    assert_simulates(model, compiled, x)
    assert x.min() < 0


def test_truncate_double_keeps_one_engine_and_the_types():
    model, x = nn.Linear(8, 8).double().eval(), torch.randn(2, 8, dtype=torch.double)
    compiled = build(model, x, truncate_double=True)
    assert modes(compiled) == ["float"]
    assert_simulates(model, compiled, x)


@pytest.fixture
def broken_in_the_middle():
    x = torch.randn(4, 32)
    layers = {"first": nn.Linear(32, 32), "second": nn.Linear(32, 32)}
    return with_modelopt(
        Function(lambda m, x: m.second(m.first(x).abs().lgamma()), **layers), "INT8_DEFAULT", x
    ), x


def test_a_graph_break_shows_in_the_report_and_costs_no_quantization(broken_in_the_middle):
    model, x = broken_in_the_middle
    compiled = build(model, x)
    assert (len(compiled.engines), modes(compiled)) == (2, ["native", "native"])
    assert [entry.operator for entry in compiled.report.fallbacks] == ["aten.lgamma.default"]
    assert "aten.lgamma.default" in str(compiled.report)
    assert len(assert_verified(model, compiled, x).layers) == 2
    with pytest.raises(trt_quant.TrtQuantError, match=r"aten\.lgamma\.default can't be part of an engine"):
        build(model, x, require_full_compilation=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"torch_executed_ops": {"torch.ops.aten.linear.default"}}, ["torch", "torch"]),
        ({"torch_executed_modules": ["second"]}, ["native", "torch"]),
        ({"min_block_size": 50}, ["torch", "torch"]),
    ],
    ids=["operators", "modules", "min_block_size"],
)
def test_a_layer_left_to_pytorch_keeps_its_arithmetic(broken_in_the_middle, settings, expected):
    model, x = broken_in_the_middle
    compiled = build(model, x, **settings)
    assert modes(compiled) == expected
    assert next(iter(settings)) in compiled.report.layers[1].reason
    torch.testing.assert_close(compiled.simulate(x), model(x))
    with pytest.raises(trt_quant.TrtQuantError, match="second"):
        build(model, x, require_native=True, **settings)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_written_as_matmuls_builds_for_a_batch_of_one(dtype):
    sizes = {"n_layer": 1, "n_embd": 128, "n_head": 2, "vocab_size": 512, "n_positions": 64}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_implementation="eager", **sizes))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    model, tokens = model.to(dtype).eval(), torch.randint(512, (1, 9))
    assert_verified(model, build(model, tokens), tokens)


def test_convolutions_stay_in_the_engine_for_a_wide_range_of_batches():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding="same")).eval()
    spec = trt_quant.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 8, 8), max_shape=(32, 3, 8, 8))
    compiled = build(model, spec)
    assert (modes(compiled), compiled.report.fallbacks) == (["float", "float"], [])
    assert_simulates(model, compiled, torch.randn(spec.max_shape))


@pytest.mark.parametrize(
    ("mode", "corners"), [("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)]
)
def test_resizing_to_the_size_of_a_dynamic_input(mode, corners):
    model = Function(lambda m, x: F.interpolate(x[..., ::2, ::2], x.shape[2:], None, mode, corners))
    spec = trt_quant.Input(min_shape=(1, 2, 8, 8), opt_shape=(2, 2, 10, 12), max_shape=(3, 2, 15, 16))
    compiled = build(model, spec)
    assert compiled.report.fallbacks == []
    for shape in (spec.min_shape, spec.max_shape):
        assert_simulates(model, compiled, torch.randn(shape))
