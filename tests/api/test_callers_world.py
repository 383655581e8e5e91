"""Compiling and verifying leave the model, the other threads and the process as they were."""

import collections
import contextlib
import copy
import gc
import linecache
import logging
import pickle
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from torch import nn

import trt_quant
from tests.helpers.support import Function, assert_simulates, assert_verified, build, mlp
from trt_quant.common.quiet import quiet
from trt_quant.quantization.legacy import quantize_linear_layers, quantize_uniformly

pytestmark = pytest.mark.forks

X = torch.linspace(-1, 1, 192).reshape(2, 3, 32)


def test_a_diffusers_model_keeps_its_config():
    model = diffusers.AutoencoderTiny(
        encoder_block_out_channels=(4,),
        decoder_block_out_channels=(4,),
        num_encoder_blocks=(1,),
        num_decoder_blocks=(1,),
    ).eval()
    config, x = dict(model.config), torch.randn(1, 3, 4, 4)
    assert_verified(model, build(model, x), x)
    assert dict(model.config) == config


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_whatever_forward_changes_is_put_back(failure):
    def forward(m, x):
        m.history["outputs"].append(x)
        m.recent.append(1)
        m.state.calls += 1
        m.order.move_to_end("a")
        m.counter += 1
        m.last = "seen"
        if failure:
            raise failure
        return x + 1

    state = {
        "history": {"outputs": []},
        "recent": collections.deque([0], 1),
        "state": types.SimpleNamespace(calls=0),
        "order": collections.OrderedDict(a=1, b=2),
    }
    model = Function(forward, **copy.deepcopy(state))
    model.register_buffer("counter", torch.zeros(()))
    compiled = build(Function(lambda m, x: x + 1), X)
    for use in (lambda: build(model, X), lambda: trt_quant.verify(model, compiled, [X])):
        with pytest.raises((failure, trt_quant.TrtQuantError)) if failure else contextlib.nullcontext():
            use()
        assert {name: getattr(model, name) for name in state} == state
        assert (model.counter.item(), hasattr(model, "last")) == (0, False)


def process_state():
    hooks = warnings.showwarning, list(warnings.filters), logging.getLogRecordFactory(), nn.Module.__call__
    return (
        *hooks,
        logging.root.manager.disable,
        gc.isenabled(),
        gc.get_threshold(),
        torch.compiler.is_exporting(),
    )


def test_threads_compile_and_verify_at_once():
    shared = trt_quant.quantize(mlp(32, 32), "int8")
    models = [shared, mlp(32, 16), shared, mlp(32, 8, 8)]

    def work(model):
        compiled = trt_quant.compile(model, [X], target="sm120")
        assert_verified(model, compiled, X)
        return compiled

    work(shared)
    before = process_state()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, models))
    assert process_state() == before
    for model, compiled in zip(models, results, strict=True):
        assert_simulates(model, compiled, X)


@pytest.mark.parametrize(("search", "recipe"), [(trt_quant.quantize, ["int8"]), (trt_quant.autoquant, [])])
def test_a_metric_may_wait_for_another_thread_that_calls_us(search, recipe):
    model, x = mlp(128, 128), torch.randn(4, 128)

    def metric(trial):
        pool.submit(trt_quant.evaluate, trial, model, [x]).result(timeout=60)
        return 1.0

    with ThreadPoolExecutor(1) as pool:
        assert trt_quant.detect(search(model, *recipe, [x], metric=metric, min_score=0.5, target="sm89"))


def deprecated_call():
    """torch warns of this, and attributes the warning to this line."""
    nn.functional.upsample(torch.ones(1, 1, 1), 2)


def speak_as_torch(who):
    """Log and warn from torch's own source files."""
    torch._logging.warning_once(logging.getLogger("torch.speaker"), who)
    deprecated_call()


def test_a_library_is_silenced_in_the_compiling_thread_only(caplog):
    def elsewhere():
        speak_as_torch("other thread")
        return gc.isenabled()

    def forward(m, x):
        speak_as_torch("compiling thread")
        assert pool.submit(elsewhere).result()
        return x + 1

    logger = logging.getLogger("torch.speaker")
    logger.addHandler(caplog.handler)
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True, action="always") as caught:
        trt_quant.compile(Function(forward), [X], target="sm120")
    logger.removeHandler(caplog.handler)
    assert ["upsample" in str(warning.message) for warning in caught] == [True]
    assert {record.message for record in caplog.records if record.name == logger.name} == {"other thread"}
    assert logger.filters == []


def test_the_users_own_logging_and_warnings_always_work(caplog):
    def speak(who):
        logging.getLogger("my_app").info(who)
        warnings.warn(who, stacklevel=1)
        return 1.0

    model = mlp(32, 32)
    with (
        caplog.at_level(logging.INFO, "my_app"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        trt_quant.quantize(model, "int8", [X], metric=lambda _: speak("metric"), min_score=0.5, target="sm89")
        trt_quant.compile(Function(lambda m, x: x + speak("forward")), [X], target="sm120")
    assert {record.message for record in caplog.records if record.name == "my_app"} == {"metric", "forward"}
    assert {"metric", "forward"} <= {str(warning.message) for warning in caught}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_callers_autocast_reaches_no_model(device):
    seen = set()
    model = mlp(32, 32)
    model.register_forward_pre_hook(lambda *_: seen.add(torch.is_autocast_enabled(device)))
    # torch.autocast turns itself off where there is no GPU.
    torch.set_autocast_enabled(device, True)
    try:
        small = trt_quant.quantize(model, "w8a8", [X], target="sm89")
        trt_quant.evaluate(small, model, [X])
    finally:
        torch.set_autocast_enabled(device, False)
    assert seen == {False}


def test_the_users_warnings_meet_their_filters_and_outlive_a_failure():
    def metric(_):
        warnings.warn("ignored", FutureWarning, stacklevel=1)
        warnings.warn("shown", stacklevel=1)
        return 0.0

    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", category=FutureWarning, module=__name__)
        with pytest.raises(trt_quant.TrtQuantError, match="out of reach"):
            trt_quant.quantize(mlp(32, 32), "int8", [X], metric=metric, min_score=0.5, target="sm89")
    assert {str(warning.message) for warning in caught} == {"shown"}


def test_our_warnings_point_at_the_users_line():
    with pytest.warns(trt_quant.TrtQuantWarning, match="has no effect") as caught:
        trt_quant.compile(mlp(32, 32), [X], target="sm120", use_fast_partitioner=False)
    lines = [linecache.getline(warning.filename, warning.lineno) for warning in caught]
    assert ["use_fast_partitioner=False" in line for line in lines] == [True]


def test_the_users_logging_works_through_a_librarys_helpers(caplog):
    import transformers.utils.logging  # noqa: F401  (gives every logger `warning_once`)

    logger, model = logging.getLogger("my_app"), mlp(32, 32)
    model.register_forward_hook(lambda *_: logger.warning("hook", stacklevel=2))
    with quiet():
        logger.warning_once("once")
        model(X)
        logger.handle(logging.makeLogRecord({"name": "my_app", "msg": "forwarded", "levelno": logging.ERROR}))
    assert [record.message for record in caplog.records] == ["once", "hook", "forwarded"]


def test_another_threads_filters_still_apply():
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(1) as pool, quiet():
        deprecated_call()
        with pytest.raises(UserWarning, match="raised"):
            pool.submit(warnings.warn, "raised").result()


@pytest.mark.parametrize(
    "make",
    [
        lambda: quantize_linear_layers(mlp(32, 32), "int8", per_token_inputs=True),
        lambda: quantize_uniformly(nn.MultiheadAttention(32, 2, kdim=64).eval(), "int4"),
    ],
    ids=["quantized inputs", "several weights in one module"],
)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_packed_model_can_be_copied_and_pickled(make, duplicate):
    model = make()
    inputs = (X,) if isinstance(model, nn.Sequential) else (X, X.repeat(1, 1, 2), X)
    twin = duplicate(model)
    assert trt_quant.detect(twin) == ["checkpoint"]
    assert [type(module) for module in twin.modules()] == [type(module) for module in model.modules()]
    torch.testing.assert_close(twin(*inputs), model(*inputs), rtol=0, atol=0)
