import dataclasses
import functools
import json

import pytest
import torch

import trt_quant
from tests.helpers.cli import run
from tests.helpers.fake_gpu import any_gpu, fake_gpu  # noqa: F401
from tests.helpers.recipes import CASES
from tests.selftest.attempts import troubled
from trt_quant.selftest import language_models, verdicts
from trt_quant.selftest.recipes import RECIPES
from trt_quant.selftest.trial import try_recipe
from trt_quant.selftest.worker import Outcome, try_recipes

# ruff: noqa: F811

COMPILE, QUANTIZE = trt_quant.compile_language_model, trt_quant.quantize
MADE = {}


def test_it_has_the_recipes_of_the_support_table():
    missing = {
        case.name.replace("-", " ", 1) for case in CASES if not case.name.startswith("pt2e")
    } - RECIPES.keys()
    # torchao's static FP8 is a prototype with no config in its public interface.
    assert missing == {"torchao fp8-static"}


def test_a_recipe_is_built_and_checked():
    outcome = try_recipe("modelopt INT8_DEFAULT")
    assert (outcome.status, outcome.reason) == ("passed", None)
    assert outcome.details["modes"] == {"native": 6, "float": 1}
    assert (
        ("timing" in outcome.details)
        == bool(outcome.details["verification"]["plans"])
        == torch.cuda.is_available()
    )


@pytest.mark.parametrize(
    ("message", "status"), [("needs sm90", "skipped"), ("CUDA error: an illegal memory access", "failed")]
)
def test_a_cuda_error_is_no_refusal(message, status, monkeypatch):
    def quantize(case):
        raise ValueError("it can't quantize") from RuntimeError(message)

    monkeypatch.setitem(RECIPES, "x", dataclasses.replace(RECIPES["torchao mxfp8"], quantize=quantize))
    assert try_recipe("x").status == status


def shared(function, name):
    """A trial's models are seeded, and the fake GPUs differ only in how they run a plan: build each once."""

    def call(model, *args, **options):
        key = function, name, repr((args, options))
        if key not in MADE:
            MADE[key] = function(model, *args, **options)
        return MADE[key]

    return call


def try_on(gpu, name, monkeypatch):
    if gpu.counts is not None:
        build = functools.partial(gpu.build, shared(COMPILE, name))
        monkeypatch.setattr(trt_quant, "compile_language_model", build)
        monkeypatch.setattr(trt_quant, "quantize", functools.partial(gpu.without, shared(QUANTIZE, name)))
        monkeypatch.setattr(language_models, "_MANY_SLOTS", 384)
        monkeypatch.setattr(language_models, "_TIMED_WIDTH", 256)
        few = functools.partial(language_models.time_decoding, warmup=0, runs=2)
        monkeypatch.setattr(language_models, "time_decoding", few)
    return verdicts.excused(try_recipe(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", language_models.TRIALS)
def test_the_trials_of_decoding(name, any_gpu, monkeypatch):
    outcome = try_on(any_gpu, name, monkeypatch)
    assert outcome.status in ("passed", "skipped" if any_gpu.counts is None else "passed"), outcome


@pytest.mark.slow
def test_a_gpu_that_reads_past_the_key_lengths_is_not_cleared(monkeypatch):
    with fake_gpu() as gpu:
        gpu.fault = lambda inputs: inputs | {"cache_lengths": inputs["cache_lengths"] + 1}
        outcome = try_on(gpu, "generate with key lengths bfloat16", monkeypatch)
    assert (outcome.status, "25 dB are required" in outcome.reason) == ("skipped", True)
    assert "does not clear key lengths" in verdicts.advice([outcome])[0]


def test_what_the_outcomes_say_about_the_settings():
    def passed(name, **medians):
        return Outcome(name, "passed", details={key: {"p50_ms": ms} for key, ms in medians.items()})

    names = [name for name in language_models.TRIALS if "key lengths" in name]
    on_gpu, on_cpu = [passed(name, timing=1) for name in names], [*map(passed, names)]
    assert [*map(verdicts.clears_key_lengths, (on_gpu, on_gpu[:1], on_cpu))] == [True, None, None]
    assert verdicts.excused(Outcome("generate with a mask float16")).status == "failed"
    timed = passed("gemv fp8", timing=1, matmul_timing=2, batch_timing=4, batch_matmul_timing=2)
    first, second = verdicts.advice([timed])
    assert (first[:16], second[:17]) == ("For fp8 at 1 row", "For fp8 at 8 rows")
    assert first.endswith("2.00 times as fast as the matmul: keep gemv=True, the default.")
    assert second.endswith("0.50 times as fast as the matmul: compile with gemv=False.")


def test_a_crash_or_a_hang_costs_one_recipe():
    outcomes = list(try_recipes(["crashes", "works", "hangs", "works"], troubled, limit=5))
    assert [outcome.status for outcome in outcomes] == ["failed", "passed"] * 2
    assert (outcomes[0].step, outcomes[0].reason) == ("build", "the process crashed, with status 7")
    assert outcomes[2].reason == "it took more than 5 seconds"


@pytest.mark.slow
def test_the_command_writes_one_file_and_says_what_it_could_not_do(tmp_path):
    result = run("doctor", "--full", "--only", "convolutions", "-o", str(tmp_path / "report.json"))
    data = json.loads((tmp_path / "report.json").read_text())
    assert (result.code, data["ok"], data["complete"]) == (0, True, True)
    assert [entry["status"] for entry in data["recipes"]][:2] == ["passed"] * 2
    assert data["libraries"]["torch"] == torch.__version__.partition("+")[0]
    assert ("no plan was run or timed" in " ".join(result.out.split())) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "int8"], "belong to --full"),
        (["--full", "--only", "int3"], "no recipe has 'int3'"),
        (["--full", "-o", "no/file"], "there is no folder"),
    ],
)
def test_bad_flags(arguments, message):
    result = run("doctor", *arguments)
    assert result.code != 0
    assert message in " ".join(result.err.split())
