import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.support import Function, build, mlp, with_modelopt
from trt_quant import Input, TrtQuantError
from trt_quant.upstream.building import NetworkBuilder

X = torch.linspace(-2, 2, 128).reshape(4, 32)


@pytest.fixture
def no_builder(monkeypatch):
    """These are refused before the builder runs."""
    monkeypatch.delattr(NetworkBuilder, "build")


def refusal(*args, **kwargs):
    with pytest.raises(TrtQuantError) as caught:
        trt_quant.compile(*args, **{"target": "sm120", **kwargs})
    assert caught.value.remedy
    return str(caught.value)


@pytest.mark.usefixtures("no_builder")
class TestBeforeTheBuilder:
    @pytest.mark.parametrize(
        ("amax", "word"), [(float("nan"), "NaN"), (-1.0, "negative"), (float("inf"), "infinite")]
    )
    @pytest.mark.parametrize("quantizer", ["input_quantizer", "weight_quantizer"])
    @pytest.mark.parametrize("preset", ["INT8_DEFAULT", "FP8_DEFAULT", "NVFP4_DEFAULT"])
    def test_a_bad_amax(self, preset, quantizer, amax, word):
        model = with_modelopt(mlp(32, 32, 32), preset, X)
        getattr(model[2], quantizer)._amax.view(-1)[0] = amax
        assert refusal(model, [X]).startswith(f"2.{quantizer}: its amax is {word}")

    def test_a_weight_that_is_not_finite(self):
        model = with_modelopt(mlp(32, 32), "INT8_DEFAULT", X)
        model[0].weight.data[1, 1] = float("nan")
        assert refusal(model, [X]).startswith("0.weight_quantizer: the weight holds NaN")

    def test_a_quantizer_that_is_still_calibrating(self):
        model = with_modelopt(mlp(32, 32), "INT8_DEFAULT", X)
        model[0].input_quantizer.enable_calib()
        assert refusal(model, [X]).startswith("0.input_quantizer: the quantizer is still calibrating")

    @pytest.mark.parametrize(
        ("preset", "target", "message"),
        [
            ("FP8_DEFAULT", "sm86", "sm86 has no FP8. Target sm89 or later"),
            ("W4A16_NVFP4", ["sm89", "sm120"], "sm89 has no NVFP4. Target sm120 or later"),
            ("INT4_BLOCKWISE_WEIGHT_ONLY", "sm75", "sm75 has no INT4. Target sm80 or later"),
        ],
    )
    def test_a_format_that_the_target_lacks(self, preset, target, message):
        text = refusal(with_modelopt(mlp(32, 32), preset, X), [X], target=target)
        assert text.startswith("0.")
        assert message in text

    @pytest.mark.parametrize(
        ("inputs", "message"),
        [
            ([X, X], "Sequential.forward: the inputs do not fit"),
            ([], "no input is a tensor"),
            (None, "no input is a tensor"),
            ([X.numpy()], "inputs[0]: it is a ndarray"),
            ("x", "`inputs` is a str"),
            ([X.half()], "float16"),
            ([X.long()], "int64"),
            ([X[:, :5]], "torch.export failed"),
        ],
        ids=["count", "empty", "none", "array", "text", "half", "integer", "shape"],
    )
    def test_wrong_inputs(self, inputs, message):
        assert message in refusal(mlp(32, 32), inputs)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"optimisation_level": 3}, "Did you mean 'optimization_level'?"),
            ({"optimization_level": "high"}, "can't be 'high'"),
            ({"calibrator": "entropy"}, "TensorRT no longer calibrates"),
            ({"enabled_precisions": {"half", 8}}, "Give types"),
            ({"target": "ampere"}, "'ampere' is not a known target"),
            ({"target": "sm90"}, "TensorRT-RTX does not build for sm90"),
            ({"arg_inputs": [X]}, "both `inputs` and `arg_inputs`"),
        ],
        ids=lambda item: next(iter(item)) if isinstance(item, dict) else "",
    )
    def test_wrong_options(self, options, message):
        assert message in refusal(mlp(32, 32), [X], **options)

    @pytest.mark.parametrize("model", ["a/folder", lambda x: x, None], ids=["path", "function", "none"])
    def test_no_module(self, model):
        assert "Pass an nn.Module" in refusal(model, [X])

    def test_a_model_that_keeps_state(self):
        model = Function(lambda m, x: x + m.total.add_(x.sum()))
        model.register_buffer("total", torch.zeros(()))
        assert refusal(model, [X]).startswith("total: the model changes it on every call")
        assert model.total == 0


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"shape": (1,), "max_shape": (2,)},
        {"min_shape": (3,), "max_shape": (2,)},
        {"shape": 5},
        {"shape": (1,), "dtype": "half"},
    ],
    ids=str,
)
def test_an_input_spec_that_makes_no_sense(arguments):
    with pytest.raises(TrtQuantError, match="Input"):
        Input(**arguments)


def test_wrong_calls_of_the_compiled_module():
    compiled = build(mlp(32, 32), X)
    for call in (compiled, compiled.simulate):
        with pytest.raises(TrtQuantError, match=r"takes the arguments \(input\), but got \(2 positional\)"):
            call(X, X)
        with pytest.raises(
            TrtQuantError, match=r"got torch\.float16, but the engine was compiled for torch\.float32"
        ):
            call(X.half())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_running_with_no_gpu_points_to_simulate():
    with pytest.raises(TrtQuantError, match=r"needs an NVIDIA GPU.*simulate\(\)"):
        build(mlp(32, 32), X)(X)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a refittable engine builds where there is a driver")
def test_a_refittable_engine_is_refused_by_name():
    model = nn.Sequential(nn.Linear(32, 32)).eval()
    assert "'immutable_weights' can't be False here" in refusal(model, [X], immutable_weights=False)
