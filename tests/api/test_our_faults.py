"""A bug of ours becomes an error that names the stage. What is not our fault passes as it is."""

import pytest
import torch

import trt_quant
from benchmarks.sweep.models import build
from tests.helpers.support import mlp
from trt_quant import TrtQuantError


def raising(error):
    def broken(*_, **__):
        raise error

    return broken


@pytest.mark.parametrize(
    ("function", "stage"),
    [
        ("export.examples.make_examples", "prepare"),
        ("export.exporting.table_rows", "export"),
        ("passes.order.pack_weights", "lower"),
        ("pipeline.partition", "partition"),
        ("building.convert_stage", "convert"),
        ("building.ConvertedStage.build", "build"),
        pytest.param("pipeline.advise", "diagnose", marks=pytest.mark.slow),
    ],
)
def test_a_bug_names_its_stage(monkeypatch, function, stage):
    monkeypatch.setattr(f"trt_quant.compiler.{function}", raising(bug := KeyError("lost")))
    with pytest.raises(TrtQuantError, match=rf"stage '{stage}': .*KeyError: 'lost'.* report it") as caught:
        trt_quant.compile(mlp(8, 8), [torch.randn(2, 8)], target="sm89")
    assert caught.value.__cause__ is bug


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError, torch.OutOfMemoryError, UserWarning])
def test_what_is_no_bug_passes(monkeypatch, kind):
    monkeypatch.setattr("trt_quant.compiler.pipeline.export", raising(kind()))
    with pytest.raises(kind):
        trt_quant.compile(mlp(8, 8), [torch.randn(2, 8)], target="sm89")


def test_the_users_data_keeps_its_exception_and_our_quantizing_does_not(monkeypatch):
    def data():
        yield inputs
        raise KeyError("mine")

    model, inputs = build("causal/llama")
    with pytest.raises(KeyError, match="mine"):
        trt_quant.compile_language_model(model, "int8", calibration=data(), target="sm89")
    monkeypatch.setattr("trt_quant.api.quantizing.quantize_model", raising(KeyError()))
    with pytest.raises(TrtQuantError, match="stage 'quantize'"):
        trt_quant.compile_language_model(model, "int8", target="sm89")
