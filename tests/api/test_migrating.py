"""What scripts for Torch-TensorRT pass: its arguments, and its `Input`'s profiles and shared dimensions."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.fake_gpu import any_gpu  # noqa: F401
from tests.helpers.support import Function, assert_verified, build, decibels, mlp
from trt_quant import Input, TrtQuantError, TrtQuantWarning
from trt_quant.compiler.options import Options
from trt_quant.serving.service import Service
from trt_quant.upstream import torch_tensorrt

X = torch.ones(2, 16)


def profile(*sizes, width=16):
    return {f"{name}_shape": (size, width) for name, size in zip(("min", "opt", "max"), sizes, strict=True)}


def test_every_argument_is_taken_at_its_default():
    arguments = {
        name: parameter.default
        for function in (torch_tensorrt.compile, torch_tensorrt.dynamo.compile)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }
    arguments |= {"inputs": [X], "use_explicit_typing": True, "debug": False, "target": "sm120"}
    with warnings.catch_warnings(action="error", category=TrtQuantWarning):
        trt_quant.compile(mlp(16, 16), **arguments)


@pytest.mark.parametrize(
    "setting",
    [
        {"ir": "torch_compile"},
        {"debug": True},
        {"use_python_runtime": True},
        {"use_explicit_typing": False},
        {"make_refittable": False},
        {"enabled_precisions": {torch.int8}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_has_no_effect_gets_a_warning(setting):
    with pytest.warns(TrtQuantWarning, match=next(iter(setting))):
        Options.for_model(mlp(16, 16), target="sm120", **setting)


def test_a_renamed_setting_keeps_its_effect():
    with pytest.warns(TrtQuantWarning, match="retired"):
        assert Options.parse("sm120", truncate_long_and_double=True).upstream.truncate_double
    with pytest.raises(TrtQuantError, match="disagree"):
        Options.parse("sm120", truncate_long_and_double=True, truncate_double=False)


def test_a_registered_lowering_pass_gets_a_warning(request):
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
        _aten_lowering_pass,
        _remove_lowering_pass,
    )

    @_aten_lowering_pass(index=0)
    def swap_activations(module, settings):
        return module

    request.addfinalizer(lambda: _remove_lowering_pass(index=0))
    with pytest.warns(TrtQuantWarning, match="swap_activations"):
        Options.for_model(mlp(16, 16), target="sm120")


PROFILES = [profile(1, 1, 1), profile(8, 16, 32), profile(30, 64, 64)]


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    model, path = mlp(16, 16, 16), tmp_path_factory.mktemp("profiles") / "model.trtq"
    build(model, torch_tensorrt.Input(profiles=PROFILES, dtype=torch.float32)).save(path, simulator=True)
    return model, trt_quant.load(path)


def test_a_file_keeps_the_profiles(profiled):
    model, compiled = profiled
    (engine,) = compiled.engines
    assert [spec.opt_shape[0] for (spec,) in engine.profiles] == [1, 16, 64]
    assert [engine.profile_for([torch.ones(rows, 16)]) for rows in (1, 8, 31, 33)] == [0, 1, 1, 2]
    tried = assert_verified(model, compiled, torch.randn(16, 16)).other_shapes
    assert {f"input [{rows}, 16]" for rows in (1, 8, 32, 30, 64)} <= set(tried)


def test_a_shape_in_no_profile_is_refused(profiled):
    with pytest.raises(TrtQuantError, match=r"no optimization profile takes input \[4, 16\].*8\.\.32"):
        profiled[1].simulate(torch.ones(4, 16))


def test_a_server_joins_no_requests_into_such_a_shape(profiled):
    assert "profiles" in Service(profiled[1], simulate=True, max_response_bytes=1).unbatched_reason


def test_each_call_runs_in_its_profile(any_gpu):  # noqa: F811
    model = mlp(16, 16, 16)
    compiled = any_gpu.build(build, model, Input(profiles=PROFILES), disable_tf32=True)
    for rows in (64, 1, 9, 9, 1):
        x = torch.randn(rows, 16)
        assert decibels(model(x), compiled(x.cuda())) > 50


def test_profiles_that_do_not_agree_are_refused():
    model = Function(lambda _, x, y: torch.cat([x, y], 1))
    with pytest.raises(TrtQuantError, match="different numbers of profiles"):
        build(model, Input(profiles=PROFILES), Input(profiles=[PROFILES[0], PROFILES[2]]))
    with pytest.raises(TrtQuantError, match="same range in each profile"):
        build(model, Input(profiles=PROFILES), Input(profiles=[PROFILES[1], PROFILES[0], PROFILES[2]]))


@pytest.mark.parametrize("is_exported", [False, True])
def test_shared_dimensions_are_equal(is_exported):
    model = Function(lambda _, x, y: (x + 1, y * 2))
    if is_exported:
        free = {0: torch.export.Dim.DYNAMIC}
        model = torch.export.export(model, (X, X.clone()), dynamic_shapes=((free, free),))
    spec = torch_tensorrt.Input(**profile(1, 4, 8), dtype=torch.float32, shared_dims={0: "batch"})
    compiled = build(model, spec, spec)
    compiled.simulate(X, X)
    with pytest.raises(TrtQuantError, match="ties it to"):
        compiled.simulate(X, X[:1])


class Repackaging(nn.Module):
    def forward(self, x):
        rows = int(x.shape[0])
        assert isinstance(x.shape[1], int)
        return x[:rows] * torch.as_tensor(rows) + x.new_tensor(x.shape).sum() + int("2")


def test_a_size_stays_dynamic_through_int_and_as_tensor():
    model, x = Repackaging().eval(), torch.randn(7, 16)
    torch.testing.assert_close(build(model, Input(**profile(1, 4, 8))).simulate(x), model(x))
    assert "int" not in globals()
