"""The shapes that a call of `compile` can take, and what it leaves alone."""

import collections
import copy
import io
import json
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import trt_quant
from tests.helpers.support import Function, assert_simulates, assert_verified, build, mlp, with_modelopt
from tests.helpers.torchao_recipes import RECIPES
from trt_quant import Input, TrtQuantError, TrtQuantWarning
from trt_quant.upstream import torch_tensorrt

Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("table", torch.arange(3.0))
        self.eval()

    def forward(self, x, extra, *, gain=1.0, flip=False):
        y = self.layer(x + extra["shift"][0]) * gain
        y = y.flip(0) if flip else y
        return {
            "twice": (y, y),
            "input": x,
            "table": self.table,
            "pair": Pair(y.amin(), None),
            "rows": x.shape[0],
        }


def test_nested_inputs_and_outputs():
    model, x, extra = Nested(), torch.randn(4, 8), {"shift": [torch.randn(8)]}
    compiled = trt_quant.compile(
        model, arg_inputs=[x, extra], kwarg_inputs={"flip": True, "gain": 2.0}, target="sm89"
    )
    assert_simulates(model, compiled, x, extra, gain=2.0, flip=True)
    assert_simulates(model, compiled, extra=extra, x=x, flip=True, gain=2.0)
    assert_verified(model, compiled, x, extra, gain=2.0, flip=True)
    with pytest.raises(TrtQuantError, match=r"'gain': the engine was compiled for the value 2\.0"):
        compiled.simulate(x, extra, gain=3.0, flip=True)


def test_a_size_can_be_returned():
    model, extra = Nested(), {"shift": [torch.randn(8)]}
    spec = Input(min_shape=(1, 8), max_shape=(9, 8))
    assert_simulates(model, build(model, spec, extra), torch.randn(5, 8), extra)


def test_the_same_example_for_two_arguments():
    model, (x, y) = Function(lambda m, a, b: a - 2 * b), torch.randn(2, 3, 4)
    assert_simulates(model, build(model, x, x), x, y)


@pytest.mark.slow_except("Bert")
@pytest.mark.parametrize("family", ["Bert", "GPT2", "Llama"])
def test_hugging_face_models_with_two_dynamic_dimensions(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, **sizes)
    auto_class = transformers.AutoModel if family == "Bert" else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config).eval()
    spec = Input(min_shape=(1, 1), opt_shape=(2, 8), max_shape=(4, 32), dtype=torch.int64)
    compiled = build(model, kwarg_inputs={"input_ids": spec, "attention_mask": spec})
    assert (len(compiled.engines), compiled.report.fallbacks) == (1, [])
    assert model.config.use_cache
    for shape in ((1, 1), (4, 32), (3, 7)):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[1:, :3] = 0
        assert_simulates(
            model, _WithoutCache(compiled), torch.randint(50, shape), attention_mask=mask, use_cache=False
        )
    with pytest.raises(TrtQuantError, match="ties it to 'input_ids'"):
        compiled.simulate(torch.ones(2, 5, dtype=torch.int64), attention_mask=mask)


class _WithoutCache:
    """The engine returns no cache, as the model does when it is told so."""

    def __init__(self, compiled):
        self.simulate = lambda *args, use_cache, **kwargs: compiled.simulate(*args, **kwargs)


@pytest.mark.parametrize(
    "describe",
    [
        lambda: ([Input(min_shape=(1, 8), opt_shape=(1, 8), max_shape=(16, 8))], None),
        lambda: ([torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(16, 8))], None),
        lambda: ([torch.randn(4, 8)], [{0: Dim("batch", max=16)}]),
        lambda: ([torch.randn(1, 8)], {"input": {0: Dim("batch", min=1, max=16)}}),
        lambda: (torch.randn(4, 8), [{0: Dim.AUTO(max=16)}]),
    ],
    ids=["ours", "torch-tensorrt", "dim", "example-of-one", "auto"],
)
def test_ways_to_give_a_range(describe):
    model = mlp(8, 8)
    inputs, dynamic_shapes = describe()
    compiled = trt_quant.compile(model, inputs, dynamic_shapes=dynamic_shapes, target="sm89")
    for batch in (1, 2, 16):
        assert_simulates(model, compiled, torch.randn(batch, 8))
    for shape in ((17, 8), (0, 8), (4, 9), (8,)):
        with pytest.raises(TrtQuantError, match=r"outside the compiled range \[1\.\.16, 8\]"):
            compiled.simulate(torch.randn(shape))


def test_a_range_with_no_end_gets_one_and_says_so():
    with pytest.warns(TrtQuantWarning, match="takes up to 32"):
        compiled = build(mlp(8, 8), torch.randn(4, 8), dynamic_shapes=[{0: Dim("batch")}])
    assert compiled.engines[0].inputs[0].max_shape == (32, 8)


def test_an_exported_program_with_keywords_stays_usable():
    model, x, extra = Nested(), torch.randn(4, 8), {"shift": [torch.randn(8)]}
    program = torch.export.export(model, (x,), {"extra": extra, "gain": 2.0})
    before = str(program.graph)
    compiled = build(program, x, kwarg_inputs={"gain": 2.0, "extra": extra})
    assert_simulates(model, compiled, x, extra=extra, gain=2.0)
    assert_verified(program, compiled, x, gain=2.0, extra=extra)
    assert str(program.graph) == before


def snapshot(model):
    modules = [
        (name, type(m), m.training, sorted(vars(m)), len(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]
    return (
        modules,
        [(name, id(t), t._version) for name, t in model.state_dict(keep_vars=True).items()],
        repr(model),
    )


def torch_state():
    return (
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.cuda.current_device,
        torch.cuda.get_device_capability,
        torch.backends.mha.get_fastpath_enabled(),
        list(warnings.filters),
    )


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("source", ["modelopt", "torchao"])
def test_the_model_and_torch_are_left_as_they_were(source, fails):
    x, model = torch.randn(4, 128), nn.Sequential(nn.Linear(128, 128), nn.Dropout()).train()
    model = with_modelopt(model, "INT4_AWQ", x) if source == "modelopt" else RECIPES["int8-dynamic"](model)
    before = snapshot(model), torch_state()
    with warnings.catch_warnings(action="ignore"):
        if fails:
            with pytest.raises(TrtQuantError):
                build(model, torch.randn(4, 5))
        else:
            assert_verified(model, build(model, x), x)
    assert snapshot(model) == before[0]
    assert fails or torch_state() == before[1]


def test_the_engine_does_not_follow_later_changes_to_the_model():
    model, x = mlp(8, 8), torch.randn(2, 8)
    compiled, original = build(model, x), copy.deepcopy(model)
    model[0].weight.data.zero_()
    assert_simulates(original, compiled, x)


def test_training_mode_gets_a_warning_and_eval_behaviour():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), torch.randn(4, 8)
    with pytest.warns(TrtQuantWarning, match="training mode"):
        compiled = build(model, x)
    with pytest.warns(TrtQuantWarning, match="training mode"):
        from_program = build(torch.export.export(model, (x,)), x)
    assert model.training
    assert_simulates(model.eval(), compiled, x)
    assert_simulates(model, from_program, x)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_the_callers_modes_do_not_reach_the_engine(mode):
    model = mlp(8, 8)
    with mode():
        x = torch.randn(2, 8)
        result = build(model, x).simulate(x)
    torch.testing.assert_close(result, model(x.clone()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the default target is this machine's GPU")
@pytest.mark.parametrize(
    ("preset", "oldest"), [("INT8_DEFAULT", "sm80"), ("FP8_DEFAULT", "sm89"), ("NVFP4_DEFAULT", "sm120")]
)
def test_the_default_is_every_architecture_that_has_the_formats(preset, oldest):
    x, known = torch.randn(4, 32), ["sm80", "sm86", "sm89", "sm120", "sm121"]
    compiled = trt_quant.compile(with_modelopt(mlp(32, 32), preset, x), [x])
    assert compiled.report.targets == known[known.index(oldest) :]


def test_the_oldest_of_several_targets_decides_the_mode():
    x = torch.randn(4, 32)
    compiled = build(with_modelopt(mlp(32, 32), "MXFP8_DEFAULT", x), x, target=["sm120", "8.9"])
    assert compiled.report.targets == ["sm89", "sm120"]
    assert compiled.report.layers[0].reason.startswith("sm89 has no MXFP8 matmul")


def test_the_report_counts_work_and_bytes():
    x = torch.randn(5, 64)
    model = with_modelopt(mlp(64, 32, 96), "INT8_DEFAULT", x)
    model[2].input_quantizer.disable()
    compiled = build(model, x)
    data = json.loads(json.dumps(compiled.report.to_dict()))
    assert [layer["multiply_adds"] for layer in data["layers"]] == [5 * 64 * 32, 5 * 32 * 96]
    assert [layer["weight_bytes"] for layer in data["layers"]] == [64 * 32 + 4 * 32, 32 * 96 + 4 * 96]
    assert (data["shares"]["native"], data["shares"]["weight_only"]) == (0.4, 0.6)
    assert data["plan_bytes"] == len(compiled.engines[0].plan)
    assert "40.0% native, 60.0% weight_only" in str(compiled.report)


@pytest.mark.forks
def test_progress_shows_on_a_terminal_only(monkeypatch, capfd):
    build(mlp(8, 8), torch.randn(2, 8))
    assert capfd.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    build(mlp(8, 9), torch.randn(2, 8))
    assert "build" in terminal.getvalue()


@pytest.mark.parametrize("is_usual", [lambda size: size != 5, lambda size: size % 2 == 0])
def test_a_branch_on_a_size_inside_the_range_gets_a_warning(is_usual):
    model = Function(lambda m, x: x * 2 if is_usual(x.shape[0]) else x)
    with pytest.warns(trt_quant.TrtQuantWarning, match="takes the example's branch"):
        build(model, trt_quant.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(8, 8)))
